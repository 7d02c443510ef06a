"""The answer to POST /v1/chat/completions."""

import json
from collections.abc import Iterator, Sequence

from everkernel.server._chat_request import ChatRequest
from everkernel.server._json import Json
from everkernel.server._reply import ChoicesReply, scored_tokens
from everkernel.text import Answer, Delta, Engine, Stream, ToolCall


def call_json(call: ToolCall) -> Json:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _reasoning(text: str) -> Json:
    # Clients know it under either name.
    return {"reasoning_content": text, "reasoning": text} if text else {}


class ChatReply(ChoicesReply):
    body_type = ChatRequest
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest, engine: Engine) -> None:
        super().__init__(body)
        self.prompts = [body.prompt()]
        self.options = body.options(engine.tokenizer)
        self.fields = {"prompt": "messages", "schema": "response_format", "variables": "chat_template_kwargs"}
        self._scored = body.logprobs
        self._calls_sent = [0] * body.n

    def _choice(self, index: int, source: Answer | Delta, **content: Json) -> Json:
        scores = {"content": scored_tokens(source.scores), "refusal": None} if self._scored else None
        return {"index": index, **content, "logprobs": scores, "finish_reason": source.finish}

    def whole(self, streams: Sequence[Stream]) -> Json:
        choices = []
        for index, answer in enumerate(streams[0].answers):
            message: Json = {"role": "assistant", "content": answer.text, "refusal": None, "annotations": []}
            if answer.tool_calls:
                message |= {
                    "content": answer.text or None,
                    "tool_calls": [call_json(call) for call in answer.tool_calls],
                }
            choices.append(self._choice(index, answer, message=message | _reasoning(answer.reasoning)))
        return self._whole(choices, streams)

    def first_events(self) -> Iterator[bytes]:
        for index in range(len(self._calls_sent)):
            opening = {"role": "assistant", "content": ""}
            yield self._chunk([{"index": index, "delta": opening, "logprobs": None, "finish_reason": None}])

    def events(self, prompt: int, stream: Stream, delta: Delta) -> Iterator[bytes]:
        added = _reasoning(delta.reasoning)
        if delta.text:
            added["content"] = delta.text
        if delta.tool_calls:
            numbered = enumerate(delta.tool_calls, self._calls_sent[delta.index])
            added["tool_calls"] = [{"index": number, **call_json(call)} for number, call in numbered]
            self._calls_sent[delta.index] += len(delta.tool_calls)
        if added or delta.scores:
            yield self._chunk([self._choice(delta.index, delta, delta=added) | {"finish_reason": None}])
        # In a chunk of its own, since some clients read nothing else from the last one.
        if delta.finish is not None:
            yield self._chunk([{"index": delta.index, "delta": {}, "logprobs": None, "finish_reason": delta.finish}])
