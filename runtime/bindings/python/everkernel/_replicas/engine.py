"""`everkernel worker`: one replica, as an engine of Dynamo's. Token ids come in, and token ids go out."""

import asyncio
import fcntl
import os
from argparse import Namespace
from collections.abc import AsyncGenerator
from pathlib import Path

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
from everkernel._replicas.options import translate
from everkernel._replicas.parsers import reasoning_parser, tool_call_parser
from everkernel._setup import TextSetup
from everkernel._streams import tell, write
from everkernel.text import Delta, Stream, Usage


def _same_path_everywhere(folder: Path) -> str:
    """To Dynamo, the path is part of what a model is: it would reject a machine that has its copy elsewhere."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        return f"/proc/self/fd/{fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 250)}"
    finally:
        os.close(descriptor)


def _chunk(delta: Delta, usage: Usage, tokens: int) -> GenerateChunk:
    chunk: GenerateChunk = {
        "index": 0,
        "token_ids": list(delta.ids),
        # In every chunk, since the frontend reads no further one after a stop string.
        "completion_usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": usage.prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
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
        chunk["finish_reason"] = delta.finish
    return chunk


class Replica(LLMEngine):
    def __init__(self, arguments: Namespace) -> None:
        self._engine = TextSetup(arguments).load(cache_tokens=arguments.cache_tokens)
        self._page_tokens = arguments.page_size or 16
        self._streams: dict[str, Stream] = {}
        tokenizer = self._engine.tokenizer
        self.config = WorkerConfig(
            namespace=os.environ.get("DYN_NAMESPACE", "dynamo"),
            discovery_backend=os.environ.get("DYN_DISCOVERY_BACKEND", "etcd"),
            request_plane=os.environ["DYN_REQUEST_PLANE"],
            model_name=_same_path_everywhere(tokenizer.folder),
            served_model_name=arguments.name or arguments.model,
            endpoint_types="chat,completions" if tokenizer.has_template else "completions",
            tool_call_parser=arguments.tool_call_parser or tool_call_parser(tokenizer),
            reasoning_parser=arguments.reasoning_parser or reasoning_parser(tokenizer),
            enable_kv_routing=False,  # It publishes no events.
        )

    @classmethod
    async def from_args(cls, argv: list[str] | None = None) -> tuple["Replica", WorkerConfig]:
        replica = cls(parse_arguments(["worker", *(argv or [])]))
        return replica, replica.config

    async def start(self, worker_id: int) -> EngineConfig:
        decoder = self._engine.decoder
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

    async def generate(self, request: GenerateRequest, context: Context) -> AsyncGenerator[GenerateChunk, None]:
        try:
            with await self._engine.generate_async(request["token_ids"], **translate(request)) as stream:
                self._streams[context.id()] = stream
                if context.is_stopped():
                    stream.cancel()
                usage, tokens = None, 0
                async for delta in stream:
                    usage = usage or stream.answers[0].usage  # The prompt's counts are final by now.
                    tokens += len(delta.ids)
                    yield _chunk(delta, usage, tokens)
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
        if stream := self._streams.get(context.id()):
            stream.cancel()

    async def cleanup(self) -> None:
        self._engine.close()


def work(arguments: Namespace) -> int:
    replica = Replica(arguments)
    try:
        uvloop.run(Worker(replica, replica.config).run())
    except exceptions.DynamoException as error:
        raise UserError(f"Dynamo cannot run this worker: {error}") from error
    return 0
