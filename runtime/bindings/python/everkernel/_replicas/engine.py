"""`everkernel worker`: one replica, as an engine of Dynamo's. Token ids come in, and token ids go out."""

import asyncio
import fcntl
import json
import os
import time
from argparse import Namespace
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

import uvloop
from dynamo._core import Context, Endpoint
from dynamo.common.backend import (
    EngineConfig,
    GenerateChunk,
    GenerateRequest,
    LLMEngine,
    LlmRegistration,
    Worker,
    WorkerConfig,
)
from dynamo.llm import exceptions

from everkernel._arguments import parse_arguments
from everkernel._errors import Error, InvalidArgument, Timeout, UserError
from everkernel._replicas.digest import tokenizer_digest
from everkernel._replicas.environment import REPLICA_DRAIN_SECONDS
from everkernel._replicas.options import translate
from everkernel._setup import TextSetup
from everkernel._streams import tell, write
from everkernel.server._capacity import require_bounded_reply
from everkernel.server._chat import call_json
from everkernel.server._json import Json
from everkernel.server._reply import scored_tokens
from everkernel.text import Delta, Stream
from everkernel.text._plan import Plan


def _same_path_everywhere(folder: Path) -> str:
    """To Dynamo, the path is part of what a model is: it would reject a machine that has its copy elsewhere."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        return f"/proc/self/fd/{fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 250)}"
    finally:
        os.close(descriptor)


def _chunk(delta: Delta, prompt_tokens: int, cached_tokens: int, tokens: int) -> GenerateChunk:
    chunk: GenerateChunk = {
        "index": 0,
        "token_ids": list(delta.ids),
        # In every chunk, since the frontend reads no further one after a stop string.
        "completion_usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": min(cached_tokens, prompt_tokens)},
        },
    }
    if delta.scores:
        chunk["log_probs"] = [score.log_probability for score in delta.scores]
        chunk["top_logprobs"] = [
            [
                {"rank": rank, "token_id": top.id, "logprob": top.log_probability}
                for rank, top in enumerate(score.top, 1)
            ]
            for score in delta.scores
        ]
    if delta.finish is not None:
        chunk["finish_reason"] = "stop" if delta.finish == "tool_calls" else delta.finish
    return chunk


def _choice(delta: Delta) -> Json:
    """Of a chat's chunk. The frontend numbers the calls."""
    added = {
        "reasoning_content": delta.reasoning,
        "content": delta.text,
        "tool_calls": [*map(call_json, delta.tool_calls)],
    }
    return {
        "index": 0,
        "delta": {name: value for name, value in added.items() if value},
        "logprobs": {"content": scored_tokens(delta.scores)} if delta.scores else None,
        "finish_reason": delta.finish,
    }


class Replica(LLMEngine):
    def __init__(self, arguments: Namespace) -> None:
        self._engine = TextSetup(arguments).load(cache_tokens=arguments.cache_tokens)
        self._page_tokens = arguments.page_size or 16
        self._streams: dict[str, Stream | None] = {}  # None while a request is prepared.
        tokenizer = self._engine.tokenizer
        self._digest = tokenizer_digest(tokenizer)
        self.config = WorkerConfig(
            namespace=os.environ.get("DYN_NAMESPACE", "dynamo"),
            discovery_backend=os.environ.get("DYN_DISCOVERY_BACKEND", "etcd"),
            request_plane=os.environ["DYN_REQUEST_PLANE"],
            model_name=_same_path_everywhere(tokenizer.folder),
            served_model_name=arguments.name or arguments.model,
            endpoint_types="chat,completions" if tokenizer.has_template else "completions",
            enable_kv_routing=False,  # It publishes no events.
        )

    @classmethod
    async def from_args(cls, argv: list[str] | None = None) -> tuple["Replica", WorkerConfig]:
        replica = cls(parse_arguments(["worker", *(argv or [])]))
        return replica, replica.config

    async def start(self, worker_id: int) -> EngineConfig:
        self._id, decoder = worker_id, self._engine.decoder
        limits = LlmRegistration(
            # Not `max_length`, which depends on the free memory: all replicas must describe the same model.
            context_length=decoder.model.info.context,
            kv_cache_block_size=self._page_tokens,
            total_kv_blocks=decoder.statistics().pages,
            max_num_seqs=decoder.max_running(),
        )
        return EngineConfig(self.config.model_name, self.config.served_model_name, llm=limits)

    async def on_endpoint_ready(self, endpoint: Endpoint) -> None:
        async def announce() -> None:
            client = await endpoint.client()
            while endpoint.connection_id() not in client.instance_ids():
                await asyncio.sleep(0.05)
            write(f"{endpoint.connection_id()}\n")

        self._announcing = asyncio.create_task(announce())  # Dynamo registers the worker only after this call.

    def _plan_chat(self, ids: list[int], chat: Json) -> Plan:
        """An answer that has moved here has its tokens so far behind its prompt."""
        if chat["tokenizer"] != self._digest:
            raise InvalidArgument("The frontend has another tokenizer or template than the replica. Check its --model.")
        options: dict[str, Any] = json.loads(chat["chat"])
        if "logit_bias" in options:
            options["logit_bias"] = {int(token): bias for token, bias in options["logit_bias"].items()}
        plan = self._engine._plan(options)
        plan.set_prompt(ids[: chat["prompt_tokens"]], is_chat=True)
        require_bounded_reply([plan])
        plan.resume(ids[chat["prompt_tokens"] :])
        return plan

    async def generate(self, request: GenerateRequest, context: Context) -> AsyncGenerator[GenerateChunk, None]:
        engine, ids, extra = self._engine, request["token_ids"], request.get("extra_args") or {}
        self._streams[context.id()] = None
        try:
            if is_chat := "chat" in extra:
                stream = engine._start(await engine._in_background(lambda: self._plan_chat(ids, extra)))
            else:
                stream = await engine.generate_async(ids, **translate(request))
            with stream:
                self._streams[context.id()] = stream
                if context.is_stopped():
                    await self.abort(context)
                prompt_tokens = extra["prompt_tokens"] if is_chat else len(ids)
                usage, tokens = None, len(ids) - prompt_tokens
                async for delta in stream:
                    usage = usage or stream.answers[0].usage  # The prompt's counts are final by now.
                    tokens += len(delta.ids)
                    chunk = _chunk(delta, prompt_tokens, usage.cached_tokens, tokens)
                    if is_chat and delta.finish != "cancelled":
                        chunk["engine_data"] = {"choice": _choice(delta), "worker": self._id}
                    yield chunk
        except InvalidArgument as error:
            raise exceptions.InvalidArgument(str(error)) from error
        except Error as error:
            if isinstance(error, Timeout) or self._engine.decoder.device_error():
                # Once the process has gone, the frontend moves its answers to other replicas.
                tell(f"everkernel: {error}")
                os._exit(1)
            raise
        finally:
            self._streams.pop(context.id(), None)

    async def abort(self, context: Context) -> None:
        """Dynamo may now drop the generator without closing it."""
        if stream := self._streams.pop(context.id(), None):
            stream.cancel()

    async def cleanup(self) -> None:
        """Dynamo calls it after SIGTERM. Closing the Engine would cut the answers, which an exit moves."""
        deadline = time.monotonic() + REPLICA_DRAIN_SECONDS
        while self._streams:
            if time.monotonic() >= deadline:
                os._exit(0)
            await asyncio.sleep(0.05)
        self._engine.close()


def work(arguments: Namespace) -> int:
    replica = Replica(arguments)
    try:
        uvloop.run(Worker(replica, replica.config).run())
    except exceptions.DynamoException as error:
        raise UserError(f"Dynamo cannot run this worker: {error}") from error
    return 0
