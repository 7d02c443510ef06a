"""The answer to POST /v1/responses: items of reasoning, text and calls, of which one at a time is open."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from everkernel.server._errors import ApiError
from everkernel.server._json import Json, json_event
from everkernel.server._reply import Reply, count_tokens, new_id, scored_tokens
from everkernel.server._responses_request import ResponseRequest
from everkernel.text import Answer, Delta, Engine, Stream, ToolCall

_Kind = Literal["reasoning_text", "output_text"]


@dataclass
class _TextItem:
    """A message or a piece of reasoning, while it grows."""

    kind: _Kind
    id: str
    pieces: list[str] = field(default_factory=list)
    scores: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        extra = {"annotations": [], "logprobs": self.scores} if self.kind == "output_text" else {}
        return {"type": self.kind, "text": "".join(self.pieces), **extra}

    def json(self, status: str, content: list[Json]) -> Json:
        own = (
            {"type": "message", "role": "assistant"}
            if self.kind == "output_text"
            else {"type": "reasoning", "summary": []}
        )
        return {**own, "id": self.id, "status": status, "content": content}


def _usage(streams: Sequence[Stream]) -> Json:
    counts = count_tokens(streams)
    return {
        "input_tokens": counts.prompt,
        "output_tokens": counts.generated,
        "total_tokens": counts.prompt + counts.generated,
        "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": counts.reasoning},
    }


class ResponseReply(Reply):
    body_type = ResponseRequest

    def __init__(self, body: ResponseRequest, engine: Engine) -> None:
        self.prompts = [body.prompt()]
        self.options = body.options(engine)
        self.fields = {
            **dict.fromkeys(["prompt", "messages"], "input"),
            "max_tokens": "max_output_tokens",
            "schema": "text.format",
            "variables": "chat_template_kwargs",
        }
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), **body.echo(engine)}
        self._output: list[Json] = []  # The items that are done.
        self._open: _TextItem | None = None
        self._scores: list[Json] = []  # Of the tokens since the last text.
        self._status = "in_progress"
        self._events = 0

    def whole(self, streams: Sequence[Stream]) -> Json:
        for _ in self._add(streams[0].answers[0]):
            pass
        return self._finished(streams)

    def first_events(self) -> Iterator[bytes]:
        yield self._event("response.created", response=self._response())
        yield self._event("response.in_progress", response=self._response())

    def events(self, prompt: int, stream: Stream, delta: Delta) -> Iterator[bytes]:
        return self._add(delta)

    def last_events(self, streams: Sequence[Stream]) -> Iterator[bytes]:
        yield self._event(f"response.{self._status}", response=self._finished(streams))

    def error_events(self, error: ApiError) -> Iterator[bytes]:
        yield from self._close("incomplete")
        # OpenAI's event has the error's fields at the top, and that of Open Responses has them in `error`.
        yield self._event("error", code=error.code, message=str(error), param=error.param, error=error.json())
        self._status = "failed"
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        yield self._event("response.failed", response=self._response(error=cause))

    def _response(self, **known: Any) -> Json:
        unknown = dict.fromkeys(["completed_at", "incomplete_details", "error", "usage"])
        return {**self._head, "status": self._status, "output": self._output, **unknown, **known}

    def _finished(self, streams: Sequence[Stream]) -> Json:
        if self._status == "incomplete":
            return self._response(usage=_usage(streams), incomplete_details={"reason": "max_output_tokens"})
        return self._response(usage=_usage(streams), completed_at=int(time.time()))

    def _event(self, name: str, /, **fields: Any) -> bytes:
        self._events += 1
        return json_event({"type": name, "sequence_number": self._events - 1, **fields}, name)

    def _item_event(self, name: str, /, **fields: Any) -> bytes:
        return self._event(f"response.{name}", output_index=len(self._output), **fields)

    def _part_event(self, item: _TextItem, name: str, /, **fields: Any) -> bytes:
        return self._item_event(name, item_id=item.id, content_index=0, **fields)

    def _add(self, source: Answer | Delta) -> Iterator[bytes]:
        self._scores += scored_tokens(source.scores)
        if source.reasoning:
            yield from self._write("reasoning_text", source.reasoning)
        if source.text:
            yield from self._write("output_text", source.text)
        for call in source.tool_calls:
            yield from self._close("completed")
            yield from self._call(call)
        if source.finish is not None:
            self._status = "incomplete" if source.finish == "length" else "completed"
            if self._open is None and not self._output:
                yield from self._write("output_text", "")
            yield from self._close(self._status)

    def _write(self, kind: _Kind, text: str) -> Iterator[bytes]:
        if self._open is None or self._open.kind != kind:
            yield from self._close("completed")
            self._open = _TextItem(kind, new_id("msg_" if kind == "output_text" else "rs_"))
            yield self._item_event("output_item.added", item=self._open.json("in_progress", []))
            yield self._part_event(self._open, "content_part.added", part=self._open.part())
        self._open.pieces.append(text)
        scored = {}
        if kind == "output_text":
            self._open.scores += self._scores
            scored, self._scores = {"logprobs": self._scores}, []
        yield self._part_event(self._open, f"{kind}.delta", delta=text, **scored)

    def _close(self, status: str) -> Iterator[bytes]:
        if (item := self._open) is None:
            return
        if item.kind == "output_text" and self._scores:
            yield from self._write(item.kind, "")
        part = item.part()
        scored = {"logprobs": item.scores} if item.kind == "output_text" else {}
        yield self._part_event(item, f"{item.kind}.done", text=part["text"], **scored)
        yield self._part_event(item, "content_part.done", part=part)
        self._open = None
        yield self._done(item.json(status, [part]))

    def _call(self, call: ToolCall) -> Iterator[bytes]:
        arguments, item_id = json.dumps(call.arguments, ensure_ascii=False), new_id("fc_")
        item = {"type": "function_call", "id": item_id, "call_id": call.id, "name": call.name}
        yield self._item_event("output_item.added", item={**item, "arguments": "", "status": "in_progress"})
        yield self._item_event("function_call_arguments.delta", item_id=item_id, delta=arguments)
        yield self._item_event("function_call_arguments.done", item_id=item_id, name=call.name, arguments=arguments)
        yield self._done({**item, "arguments": arguments, "status": "completed"})

    def _done(self, item: Json) -> bytes:
        event = self._item_event("output_item.done", item=item)
        self._output.append(item)
        return event
