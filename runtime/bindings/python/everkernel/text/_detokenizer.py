"""Turns a stream of tokens into a stream of text that never has to be taken back."""

from collections.abc import Sequence
from itertools import compress

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

# What a tokenizer gives for bytes that are not, or not yet, a character.
INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Gives the text that tokens add to `context`, in whole characters."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        # A token's text can depend on the one before. After a context that seems incomplete, a stream would repeat it.
        self._before = list(context)
        if self._decode(self._before).endswith(INCOMPLETE):
            self._before = tokenizer.encode(".", add_special_tokens=False).ids
        self._stream = DecodeStream(self._before)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # It has no class of its own.
            # With byte fallback, one stray byte spoils a whole run of bytes, even those that were shown already.
            text, self._stream = self._decode(self._held), DecodeStream(self._held)
        if text is not None:
            self._before, self._held = self._held, []
        return text or ""

    def flush(self, *, is_whole: bool = False) -> str:
        """A stream holds back all of a token that ends inside a character. That character is left out."""
        if not self._held:
            return ""
        text = self._decode(self._before + self._held)[len(self._decode(self._before)) :]
        self._stream, self._held = DecodeStream(self._before), []
        return text if is_whole else text.rstrip(INCOMPLETE)

    def _decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text


class Stops:
    """Gives what is shown before the first stop string to be completed. What may begin one has to wait."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._shown: list[bool] = []  # For each character that is held.
        self.found = False

    def push(self, text: str, *, shown: bool = True) -> str:
        """A special token is not shown, but stop strings see it."""
        if not self._stops or self.found:
            return text if shown and not self.found else ""
        held = self._held = self._held + text
        self._shown += [shown] * len(text)
        if ends := [(start + len(stop), start) for stop in self._stops if (start := held.find(stop)) >= 0]:
            self.found, self._held = True, held[: min(ends)[1]]
            return self.flush()
        begins = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        return self._release(next(begins, len(held)))

    def flush(self) -> str:
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._shown))
        self._held, self._shown = self._held[count:], self._shown[count:]
        return text
