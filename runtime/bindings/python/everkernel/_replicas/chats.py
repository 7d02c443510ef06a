"""The frontend's half of a chat: from OpenAI's request to token ids, and from a replica's deltas to OpenAI's chunks."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator
from typing import Any

from dynamo._core import Context
from dynamo.frontend.utils import as_error_envelope, make_internal_error
from dynamo.llm import exceptions

from everkernel._errors import InvalidArgument
from everkernel._files import without_nulls
from everkernel._replicas.digest import tokenizer_digest
from everkernel._replicas.options import CHANGES_NOTHING, refuse
from everkernel.server._body import _parse
from everkernel.server._chat_request import ChatRequest
from everkernel.server._errors import ApiError
from everkernel.server._json import Json
from everkernel.text import Tokenizer
from everkernel.text._prompt import ChatPrompt
from everkernel.text._tools import choose_tools


async def _drain_once_stopped(responses: AsyncIterator[Any], context: Context) -> None:
    """The router passes a stop on only while it is read, and Dynamo drops a chat without closing its generator."""
    await context.async_killed_or_stopped()
    async for _ in responses:
        pass


async def _chunks(request: Json, responses: AsyncIterator[Any], context: Context) -> AsyncIterator[Json]:
    head = {"id": f"chatcmpl-{context.id()}", "object": "chat.completion.chunk", "created": int(time.time())}
    head["model"] = request["model"]
    wants_usage = not request.get("stream") or without_nulls(request.get("stream_options")).get("include_usage")
    opening, calls = {"role": "assistant", "content": ""}, itertools.count()
    finish = None
    async for response in responses:
        if context.is_stopped():
            return
        if response.is_error():
            yield as_error_envelope(make_internal_error(context.id(), "; ".join(response.comments() or ())))
            return
        if not (told := (response.data() or {}).get("engine_data")):
            continue
        choice, usage = told["choice"], response.data()["completion_usage"]
        for call in choice["delta"].get("tool_calls", ()):
            call["index"] = next(calls)
        choice["delta"], opening = opening | choice["delta"], {}
        metrics = {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
            "chunk_tokens": len(response.data()["token_ids"]),
            "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        }
        chunk = head | {"choices": [choice], "llm_metrics": metrics}
        if without_nulls(request.get("nvext")).get("extra_fields"):
            chunk["nvext"] = {"worker_id": {"decode_worker_id": told["worker"]}}
        yield chunk
        if (finish := choice["finish_reason"]) and wants_usage:
            yield head | {"choices": [], "usage": usage}
    if finish is None and not context.is_stopped():
        yield as_error_envelope(make_internal_error(context.id(), "The replica stopped before the answer's end."))


class Chats:
    def __init__(self, tokenizer: Tokenizer, router: Any) -> None:
        self._tokenizer, self._router = tokenizer, router
        self._digest = tokenizer_digest(tokenizer)

    def _for_replica(self, request: Json) -> Json:
        fields = {name: value for name, value in without_nulls(request).items() if value != CHANGES_NOTHING.get(name)}
        extensions = without_nulls(fields.pop("nvext", None))
        salt = extensions.pop("cache_salt", None)
        extras = set(extensions.pop("extra_fields", ())) - {"worker_id"}
        fields["chat_template_kwargs"] = fields.pop("chat_template_args", None)
        fields.pop("stream_options", None)
        fields["regex"] = fields.pop("guided_regex", None)
        refuse(
            [*extensions, *extras, *(name for name in fields if name == "n" or name not in ChatRequest.model_fields)]
        )

        own, body = self._tokenizer, _parse(ChatRequest, json.dumps(without_nulls(fields)).encode())
        options = without_nulls(body.options(own) | {"scope": salt})
        prompt = ChatPrompt(
            own._encoder, own._template, own._format, choose_tools(options).shown, options.get("variables")
        )
        ids = prompt.add(body.prompt()).ids
        return {
            "model": body.model,
            "token_ids": ids,
            **{group: {} for group in ("sampling_options", "stop_conditions", "output_options")},
            "eos_token_ids": [],
            "annotations": [],
            "routing": {"cache_salt": salt},
            # As a string, in which the properties of a schema keep their order.
            "extra_args": {"chat": json.dumps(options), "prompt_tokens": len(ids), "tokenizer": self._digest},
        }

    async def answer(self, request: Json, context: Context) -> AsyncIterator[Json]:
        try:
            prepared = await asyncio.to_thread(self._for_replica, request)
        except (ApiError, InvalidArgument) as error:
            raise exceptions.InvalidArgument(str(error)) from error
        try:
            responses = await self._router.generate(prepared, context=context)
        except Exception:  # The router has no type of its own for a request that was cancelled on its way.
            if context.is_stopped():
                return
            raise
        draining = asyncio.create_task(_drain_once_stopped(responses, context))
        try:
            async for chunk in _chunks(request, responses, context):
                yield chunk
        finally:
            if not context.is_stopped():
                draining.cancel()
