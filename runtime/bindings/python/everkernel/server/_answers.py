"""The running answers of one request."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

from everkernel._errors import Error, Timeout
from everkernel.server._capacity import require_bounded_reply
from everkernel.server._errors import ApiError
from everkernel.server._metrics import Metrics
from everkernel.text import Delta, Engine, Stream
from everkernel.text._options import given_options


class Answers:
    """Reads each prompt's Stream in a task of its own.

    Stop strings and grammars advance as a Stream is read, so they must not wait for the client or for another prompt.
    """

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.streams: list[Stream] = []
        self._engine, self._metrics = engine, metrics
        self._arrival = time.perf_counter()
        self._readers: list[asyncio.Task[None]] = []
        # A prompt's number and a Delta; None at the end of a Stream; or what it raised.
        self._arrived: asyncio.Queue[tuple[int, Delta] | Exception | None] = asyncio.Queue()

    async def start(self, prompts: Sequence[Any], options: dict[str, Any], *, echo: bool) -> None:
        engine, given = self._engine, given_options(options)
        plans = [await engine._in_background(partial(engine._prepare, prompt, given)) for prompt in prompts]
        require_bounded_reply(plans, echo=echo)
        for number, plan in enumerate(plans):
            self.streams.append(engine._start(plan))
            self._readers.append(asyncio.create_task(self._read(number)))

    def close(self) -> None:
        for reader in self._readers:
            reader.cancel()
        for stream in self.streams:
            stream.cancel()

    async def batches(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        """All Deltas that have come, each with its prompt's number. A failure is raised after those before it."""
        running, batch = len(self.streams), []
        while running > 0:
            arrived = await self._arrived.get()
            if isinstance(arrived, tuple):
                batch.append(arrived)
            else:
                running -= 1
            if batch and (self._arrived.empty() or isinstance(arrived, Exception)):
                yield batch
                batch = []
            if isinstance(arrived, Exception):
                raise arrived

    async def _read(self, number: int) -> None:
        stream = self.streams[number]
        began: dict[int, float] = {}
        ended: dict[int, float] = {}
        try:
            async for delta in stream:
                if delta.finish == "cancelled":
                    raise ApiError(503, "server_error", "The engine was closed before the answer had ended.")
                self._arrived.put_nowait((number, delta))
                if delta.ids:
                    ended[delta.index] = time.perf_counter()
                    began.setdefault(delta.index, ended[delta.index])
            self._measure(stream, began, ended)
        except Timeout as error:
            # Only a further step shows whether the device is stuck, and /health must not wait for the next client.
            with contextlib.suppress(Error):
                await self._engine.generate([0], max_tokens=1).result_async()
            self._arrived.put_nowait(error)
        except Exception as error:
            self._arrived.put_nowait(error)
        else:
            self._arrived.put_nowait(None)

    def _measure(self, stream: Stream, began: dict[int, float], ended: dict[int, float]) -> None:
        answers = stream.answers
        for index, first in began.items():
            usage = answers[index].usage
            self._metrics.queue_seconds.observe(usage.queue_seconds or 0)
            self._metrics.first_token_seconds.observe(first - self._arrival)
            if ended[index] > first:
                self._metrics.token_seconds.observe((ended[index] - first) / (usage.tokens - 1))
