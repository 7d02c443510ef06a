"""Stream: the answers to one prompt, as they come. See docs/text.md."""

import asyncio
import operator
import threading
import weakref
from collections.abc import Callable, Iterator

from everkernel._request import Request, RequestOptions
from everkernel.text._choice import Choice
from everkernel.text._plan import Plan
from everkernel.text._reader import score
from everkernel.text._results import Answer, Delta, Score
from everkernel.text._sources import Source


def _cancel(choices: list[Choice]) -> None:
    for choice in choices:
        if choice.source is not None:
            choice.source.cancel()


class Stream:
    """Read it with `for` or `async for`, one reader at a time. When it goes, it is cancelled."""

    def __init__(self, plan: Plan, begin: Callable[[RequestOptions], Request] | None = None) -> None:
        """A conversation gives `begin`, which starts a turn on its own sequence."""
        self.prompt_ids = list(plan.ids)
        self._plan = plan
        self._log: list[Delta] = []
        self._unread = iter(self._log)
        self._choices = [Choice(plan, index, self._log) for index in range(plan.count)]
        self._is_cancelled = False
        self._error: Exception | None = None
        self._lock = threading.RLock()
        weakref.finalize(self, _cancel, self._choices)
        self._choices[0].start(begin or self._generate, goes_on=begin is not None)

    def __iter__(self) -> Iterator[Delta]:
        # A Python function in between could be interrupted while it holds a delta.
        return map(next, iter(self._wait, None))

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Delta:
        # Tokens may come faster than they are read, and other tasks need their turn.
        await asyncio.sleep(0)
        while (source := self._awaited()) is not None:
            await source.wait_async()
        if not self._has_unread():
            raise StopAsyncIteration
        return next(self._unread)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        """Ends each answer where its reader stands. Any thread may call it, at any time."""
        with self._lock:
            self._is_cancelled = True
            _cancel(self._choices)

    @property
    def answers(self) -> list[Answer]:
        """The sum of the deltas that have been read."""
        logged = self._log[:]
        read: list[list[Delta]] = [[] for _ in self._choices]
        for delta in logged[: len(logged) - operator.length_hint(self._unread)]:
            read[delta.index].append(delta)
        return [choice.answer(deltas) for choice, deltas in zip(self._choices, read, strict=True)]

    def result(self) -> Answer:
        """Reads to the end, and gives the first answer."""
        for _ in self:
            pass
        return self.answers[0]

    async def result_async(self) -> Answer:
        async for _ in self:
            pass
        return self.answers[0]

    def prompt_scores(self) -> list[Score]:
        """With `score_prompt`, one for each token of the prompt but the first. All are there with the first delta."""
        return [score(self._plan.tokenizer, token) for token in self._first.turn.prompt_scores()]

    @property
    def _first(self) -> Source:
        assert self._choices[0].source is not None
        return self._choices[0].source

    def _generate(self, options: RequestOptions) -> Request:
        return self._plan.decoder.generate(self._plan.ids, **options)

    def _close(self) -> None:
        self.cancel()
        for choice in self._choices:
            if choice.source is not None:
                choice.source.close()

    def _has_unread(self) -> bool:
        return operator.length_hint(self._unread) > 0

    def _wait(self) -> Iterator[Delta] | None:
        while (source := self._awaited()) is not None:
            source.wait()
        return self._unread if self._has_unread() else None

    def _awaited(self) -> Source | None:
        """What to wait for; None if there is a delta to read, or none is left to come."""
        if not self._has_unread() and self._error is None:
            try:
                self._advance()
            except Exception as error:
                self._error = error
                self.cancel()
        if self._has_unread():
            return None
        if self._error is not None:
            raise self._error
        # The oldest has tokens while any has: the others may be waiting for a slot.
        return next((choice.source for choice in self._choices if not choice.is_finished), None)

    def _advance(self) -> None:
        with self._lock:
            for choice in self._choices:
                # Once the first has computed the prompt, the others find it in the cache.
                if choice.source is None and self._log and not self._is_cancelled:
                    choice.start(self._generate)
                choice.advance(self._is_cancelled)
