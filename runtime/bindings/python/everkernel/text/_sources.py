"""Where the tokens of one answer come from: straight from a turn, or through a thread that holds it to a grammar."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Sequence

from everkernel._request import Finish, Request, Token
from everkernel.text._grammar import Grammar


class Source:
    """Its tokens pile up in `tokens`, and all have come once `finish` is set."""

    def __init__(self, request: Request, *, goes_on: bool) -> None:
        """Unless the sequence `goes_on` in another turn, its pages are released at the end."""
        self.request, self.turn, self._goes_on = request, request.turn(), goes_on
        self.tokens: list[Token] = []
        self.finish: Finish | None = None
        self.error: Exception | None = None
        # Once it is set, the request may be in a later turn, which is not this one's to touch.
        self._is_cancelled = False
        self._lock = threading.RLock()

    def wait(self) -> None:
        self.turn.wait_ready()

    async def wait_async(self) -> None:
        await self.turn.wait_ready_async()

    def collect(self) -> None:
        self._drain()

    def cancel(self) -> None:
        with self._lock:
            if not self._is_cancelled:
                self.request.cancel()
                if not self._goes_on:
                    self.request.rewind(0)
                self._is_cancelled = True

    def close(self) -> None:
        self.cancel()

    def _drain(self) -> None:
        finish = self.turn.finish()
        # No Python code runs between a token's leaving the turn and its arrival here, so Ctrl-C loses none.
        self.tokens.extend(iter(self.turn._handle.poll, None))
        if finish == "failed" and self.error is None:
            try:
                self.turn.next()
            except Exception as error:
                self.error = error
        self.finish = self.finish or finish


class GuidedSource(Source):
    """The thread works out each mask while the model runs, whatever the reader does. llguidance releases the GIL."""

    def __init__(
        self, request: Request, grammar: Grammar, stop_ids: Sequence[int], vocabulary: int, *, goes_on: bool
    ) -> None:
        super().__init__(request, goes_on=goes_on)
        self._grammar, self._matcher = grammar, grammar.matcher()
        self._stop_ids, self._mask_bytes = stop_ids, (vocabulary + 31) // 32 * 4
        self._collected = 0
        self._wake: Callable[[], object] = lambda: None
        self._thread = threading.Thread(target=self._run, name="everkernel grammar", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        news = threading.Lock()
        news.acquire()
        self._wake = lambda: news.locked() and news.release()  # type: ignore[func-returns-value]
        if not self._has_news():
            news.acquire()

    async def wait_async(self) -> None:
        loop, news = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(news.set)
        if not self._has_news():
            await news.wait()

    def collect(self) -> None:
        self._collected = len(self.tokens)

    def close(self) -> None:
        self.cancel()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _has_news(self) -> bool:
        return self.finish is not None or len(self.tokens) > self._collected

    def _run(self) -> None:
        try:
            while self.finish is None:
                self._guide()
                self._tell()
        except Exception as error:
            self.error, self.finish = error, "failed"
            self._tell()
        self.cancel()

    def _tell(self) -> None:
        with contextlib.suppress(RuntimeError):  # The reader's loop is closed.
            self._wake()

    def _guide(self) -> None:
        self.turn.wait_ready()
        finish, asks = self.turn.finish(), self.request.waiting()
        tokens = list(iter(self.turn.poll, None))
        if finish == "failed":
            self.tokens += tokens
            self.turn.next()
        for token in tokens:
            if token.id not in self._stop_ids:
                self._matcher.consume_token(token.id)
        mask = self._mask() if asks and finish is None else None
        self.tokens += tokens
        self._grammar.require_no_error(self._matcher)
        if self._matcher.is_stopped():
            # Nothing but an end token could follow, which is not worth a step.
            self.finish = "stop"
        elif mask is None:
            self.finish = finish
        else:
            with self._lock:
                if not self._is_cancelled and self.request.waiting():
                    self.request.resume(allowed=memoryview(mask).cast("I"))

    def _mask(self) -> bytearray:
        """llguidance's, with the model's end tokens in the place of the one that it knows."""
        mask = bytearray(self._matcher.compute_bitmask().ljust(self._mask_bytes, b"\0"))
        # Its own is allowed wherever free text may end, even if that is only the reasoning.
        end, may_end = self._grammar.end_token, self._matcher.is_accepting()
        for token, is_allowed in (end, 0), *((token, may_end) for token in self._stop_ids):
            mask[token // 8] = mask[token // 8] & ~(1 << token % 8) | is_allowed << token % 8
        return mask[: self._mask_bytes]
