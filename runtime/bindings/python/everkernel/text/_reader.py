"""From the tokens of one answer to its deltas."""

from collections.abc import Iterable

from everkernel._request import Token
from everkernel.text._detokenizer import Detokenizer
from everkernel.text._plan import Plan
from everkernel.text._results import Delta, Finish, Score
from everkernel.text._tokenizer import Tokenizer


def score(tokenizer: Tokenizer, token: Token) -> Score:
    def one(at: int, log_probability: float, top: tuple[Score, ...] = ()) -> Score:
        written = tokenizer.token_bytes(at)
        return Score(at, written.decode(errors="replace"), written, log_probability, top)

    return one(token.id, token.log_probability, tuple(one(*entry) for entry in token.top))


class Reader:
    def __init__(self, plan: Plan, index: int) -> None:
        self._plan, self._index = plan, index
        self._detokenizer = Detokenizer(plan.tokenizer._tokenizer, plan.context)
        self._parser = plan.parser()
        self.count = self.reasoning_tokens = 0
        for token in plan.written:
            self._push(token)
        self.read((), None)  # Drops what has been delivered.

    def read(self, tokens: Iterable[Token], finish: Finish | None) -> Delta:
        """`finish` follows the last of `tokens`, unless a stop string or a call ends the answer before."""
        parser, taken = self._parser, []
        for token in tokens:
            was_reasoning = parser.is_reasoning
            self._push(token.id)
            taken.append(token)
            self.reasoning_tokens += was_reasoning or parser.is_reasoning
            if parser.is_done:
                break
        self.count += len(taken)
        if finish is not None and not parser.is_done:
            parser.text(self._detokenizer.flush(is_whole=finish == "stop" and self._plan.grammar is not None))
        if finish is not None or parser.is_done:
            parser.end()
            if finish == "stop" or parser.is_done:
                finish = "tool_calls" if parser.has_called else "stop"
        scores = tuple(score(self._plan.tokenizer, token) for token in taken) if self._plan.wants_scores else ()
        ids = tuple(token.id for token in taken)
        delta = Delta(self._index, parser.reasoning, parser.answer, tuple(parser.calls), ids, scores, finish)
        parser.reasoning, parser.answer, parser.calls = "", "", []
        return delta

    def _push(self, token: int) -> None:
        plan, parser = self._plan, self._parser
        marker = plan.markers.get(token)
        if marker is not None or token in plan.hidden:
            parser.text(self._detokenizer.flush(is_whole=plan.grammar is not None))
            if marker is not None and parser.marker(marker):
                # A stop string such as ">" is not meant for the markers around reasoning and calls.
                if any(marker in stop for stop in plan.stops):
                    parser.hidden(marker)
                return
            if token in plan.hidden:
                parser.hidden(plan.tokenizer._tokenizer.id_to_token(token) or "")
                return
        parser.text(self._detokenizer.push(token))
