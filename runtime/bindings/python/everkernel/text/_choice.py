"""One of a request's answers, from its start to its last delta."""

from collections.abc import Callable
from itertools import chain

from everkernel._request import Request, RequestOptions
from everkernel.text._plan import Plan
from everkernel.text._reader import Reader
from everkernel.text._results import Answer, Delta, Finish, Usage
from everkernel.text._sources import GuidedSource, Source

_FINISHES: dict[str | None, Finish] = {"stop": "stop", "length": "length", "cancelled": "cancelled"}


class Choice:
    def __init__(self, plan: Plan, index: int, log: list[Delta]) -> None:
        """Its deltas go to `log`, which is also the only record of its progress that Ctrl-C cannot leave half made."""
        self._plan, self._index, self._log = plan, index, log
        self.source: Source | None = None
        self._reader = Reader(plan, index)
        self._is_in_doubt = self.is_finished = False

    def start(self, begin: Callable[[RequestOptions], Request], *, goes_on: bool = False) -> None:
        plan, request = self._plan, begin(self._plan.options(self._index))
        if plan.grammar is None:
            self.source = Source(request, goes_on=goes_on)
        else:
            vocabulary = plan.decoder.model.info.vocabulary
            self.source = GuidedSource(request, plan.grammar, plan.stop_ids, vocabulary, goes_on=goes_on)

    def advance(self, is_cancelled: bool) -> None:
        """Logs a delta if there is news. Raises the error of a turn that failed, once its tokens are logged."""
        if self._is_in_doubt:
            self._recover()
        if self.is_finished:
            return
        if is_cancelled:
            self._commit(lambda: Delta(self._index, finish="cancelled"))
        elif (source := self.source) is not None:
            source.collect()
            finish, tokens = source.finish, source.tokens[self._reader.count :]
            if tokens or finish in _FINISHES:
                self._commit(lambda: self._reader.read(tokens, _FINISHES.get(finish)))
            elif finish is not None and source.error is not None:
                raise source.error

    def answer(self, deltas: list[Delta]) -> Answer:
        ids, finish = tuple(chain.from_iterable(delta.ids for delta in deltas)), deltas[-1].finish if deltas else None
        counts = len(ids), min(self._reader.reasoning_tokens, len(ids))
        usage = Usage(len(self._plan.ids), 0, *counts, None, None)
        if self.source is not None:
            turn = self.source.turn.statistics()
            usage = Usage(
                usage.prompt_tokens, turn.cached_tokens, *counts, turn.queue_seconds, turn.first_token_seconds
            )
        return Answer(
            "".join(delta.reasoning for delta in deltas),
            "".join(delta.text for delta in deltas),
            tuple(chain.from_iterable(delta.tool_calls for delta in deltas)),
            ids,
            tuple(chain.from_iterable(delta.scores for delta in deltas)),
            finish,
            self._plan.limit if finish == "length" else None,
            self._plan.seed(self._index),
            usage,
        )

    def _commit(self, make: Callable[[], Delta]) -> None:
        self._is_in_doubt = True
        delta = make()
        if delta.finish is not None and self.source is not None:
            self.source.cancel()
        self._log.append(delta)
        self.is_finished, self._is_in_doubt = delta.finish is not None, False

    def _recover(self) -> None:
        """An exception came in the middle of a delta. A new reader takes the tokens of those that were logged."""
        deltas = [delta for delta in self._log if delta.index == self._index]
        self._reader = Reader(self._plan, self._index)
        if self.source is not None:
            self._reader.read(self.source.tokens[: sum(len(delta.ids) for delta in deltas)], None)
        self.is_finished, self._is_in_doubt = any(delta.finish for delta in deltas), False
