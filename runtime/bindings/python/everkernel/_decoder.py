"""Decoder: generates tokens for many requests on one Model. See docs/decoding.md."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import numpy as np
from typing_extensions import Unpack

from everkernel import _native
from everkernel._buffer import Buffer, borrowed
from everkernel._errors import DeviceError
from everkernel._model import CacheFormat, Model
from everkernel._request import Prompt, Request, RequestOptions
from everkernel._tasks import Graph, require_type

LOGITS_ROW: np.dtype[Any] = np.dtype([("position", "i4"), ("previous_token", "i4"), ("tag", "u8")], align=True)


@dataclass(frozen=True)
class StepLogits:
    """The memory of one step, between the model and the sampler. Give it only to tasks of that Graph."""

    rows: Buffer  # Of LOGITS_ROW.
    logits: Buffer
    hidden: Buffer


class DecoderOptions(TypedDict, total=False):
    max_running: int | None
    cache_tokens: int | None
    cache_states: int | None
    cache_share: float | None
    share_prefixes: bool
    final_hidden: bool
    before_sampling: Callable[[Graph, StepLogits], None] | None
    cache_format: CacheFormat
    chunk_tokens: int
    busy_chunk_tokens: int
    token_gap: float | None  # In seconds.
    draft_tokens: int | None
    before_drafting: Callable[[Graph, StepLogits], None] | None


@dataclass(frozen=True)
class DecoderStatistics:
    steps: int
    rows: int
    drafted: int
    accepted: int
    pages_taken: int
    requests: int
    pages: int
    free_pages: int
    states: int
    free_states: int
    waiting: int
    running: int
    turns: int
    tokens: int
    prompt_tokens: int
    cached_tokens: int
    evicted_pages: int
    preemptions: int


def _stop_thread(decoder: _native.Decoder) -> None:
    with contextlib.suppress(DeviceError):  # A child of `fork` has no thread.
        decoder.stop_thread()


class Decoder:
    """Any thread may call any method. Requests advance only while someone steps, or after `start_thread`."""

    def __init__(self, model: Model, **options: Unpack[DecoderOptions]) -> None:
        """Allocates and compiles all that requests need."""
        require_type("model", model, Model)
        self.model = model
        self._kept: dict[int, object] = {}  # The requests that have callbacks, until their turns end.
        place, used = model.runtime._place, [model._uses]

        def lend(
            add_tasks: Callable[[Graph, StepLogits], None], handle: _native.Graph, spans: dict[str, tuple[int, int]]
        ) -> None:
            graph = Graph()
            graph._handle = handle
            rows, hidden = borrowed(spans["rows"], LOGITS_ROW, place), borrowed(spans["hidden"], "f4", place)
            add_tasks(graph, StepLogits(rows, borrowed(spans["logits"], "f4", place, writable=True), hidden))
            for uses in graph._uses:
                uses.require_reachable(place)
            used.extend(graph._uses)

        hooks = [options.pop("before_sampling", None), options.pop("before_drafting", None)]
        model.runtime._handle.drain()
        self._handle = _native.make_decoder(model._handle, options, *(hook and partial(lend, hook) for hook in hooks))
        # Steps may still be queued when the Decoder goes.
        weakref.finalize(self, model.runtime._in_flight.hold, used)
        # Later finalisers run first: no step may follow that one, nor the Runtime's at exit.
        weakref.finalize(self, _stop_thread, self._handle)

    def generate(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Request:
        """Puts a request in line. Keep the Request, unless it has callbacks: when it goes, it is cancelled."""
        request = Request(self)
        request._handle = request._start(self._handle.generate, prompt, options)
        return request

    def step(self) -> bool:
        """Advances all requests. False if each has finished or waits for an answer."""
        return self._handle.step()

    def try_step(self) -> bool:
        """Like `step`, but it does not wait."""
        return self._handle.try_step()

    def start_thread(self) -> None:
        """From now on a native thread steps, without the GIL, and sleeps while there is nothing to do."""
        self._handle.start_thread()

    def stop_thread(self) -> None:
        """Undoes that; the requests stay. It also happens when the Decoder goes, and at exit."""
        self._handle.stop_thread()

    def has_thread(self) -> bool:
        return self._handle.has_thread()

    def device_error(self) -> str:
        """Why no request can succeed now: the device is lost, or is stuck in a task. Else empty."""
        return self._handle.device_error()

    def max_length(self) -> int:
        """The longest sequence."""
        return self._handle.max_length()

    def max_running(self) -> int:
        """So many requests advance in one step."""
        return self._handle.max_running()

    def statistics(self) -> DecoderStatistics:
        return DecoderStatistics(**self._handle.statistics())
