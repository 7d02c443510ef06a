"""Tokenises text from strangers: within limits, and so that it makes no special token."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import Tokenizer

from everkernel._sandbox import OUTPUT_BYTES
from everkernel._streams import MAX_PROMPT_BYTES
from everkernel.text._errors import InvalidRequest, PromptTooLong
from everkernel.text._markers import ChatEncoder, Escaper, Markers, tokenize

# Longer texts are measured in slices of this many characters before they are tokenised whole.
_SLICE = 1 << 16
_DEEPEST = 64
# Templates look these up, so they must pass even if they end with the first letters of a marker.
_FIELDS = {"role", "content", "tool_calls", "function", "name", "arguments", "description", "parameters", "type", "id"}


def checked_text(text: object, field: str = "prompt") -> str:
    if not isinstance(text, str):
        raise InvalidRequest(f"There is a {type(text).__name__} in `{field}` where a string should be.", field)
    try:
        size = len(text) if len(text) > MAX_PROMPT_BYTES else len(text.encode())
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"A string in `{field}` is not valid Unicode: it has a lone surrogate.", field) from error
    if size > MAX_PROMPT_BYTES:
        raise PromptTooLong(f"A string in `{field}` is longer than the limit of {MAX_PROMPT_BYTES >> 20} MiB.", field)
    return text


def checked_json(value: object, field: str, max_bytes: int = OUTPUT_BYTES) -> Any:
    """A copy, of dicts and lists. The work is bounded by the limit, whatever the value's size."""
    left = max_bytes

    def copy(value: object, depth: int) -> object:
        nonlocal left
        left -= 2 + (len(value) if isinstance(value, str) else 0)
        if left < 0:
            limit = f"{max_bytes >> 20} MiB" if max_bytes >= 1 << 20 else f"{max_bytes >> 10} KiB"
            kind = PromptTooLong if field == "messages" else InvalidRequest
            raise kind(f"`{field}` is larger than the limit of {limit}.", field)
        if depth > _DEEPEST:
            raise InvalidRequest(f"`{field}` is nested deeper than the limit of {_DEEPEST} levels.", field)
        if isinstance(value, str):
            return checked_text(value, field)
        if isinstance(value, Mapping):
            return {copy(checked_text(key, field), depth): copy(part, depth + 1) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [copy(part, depth + 1) for part in value]
        if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        what = value if isinstance(value, float) else f"a {type(value).__name__}"
        raise InvalidRequest(f"`{field}` holds {what}, which JSON has no way to write.", field)

    return copy(value, 0)


class Encoder:
    def __init__(self, tokenizer: Tokenizer, of_turns: Markers, markers: Markers, context: int | None) -> None:
        self._tokenizer, self._of_turns, self._markers, self._context = tokenizer, of_turns, markers, context
        self.chat = ChatEncoder(tokenizer, markers)
        self.escaper = Escaper()

    def escaped(self, value: Any) -> Any:
        """JSON, ready to pass through a template."""
        if isinstance(value, dict):
            return {key if key in _FIELDS else self.escaped(key): self.escaped(part) for key, part in value.items()}
        if isinstance(value, list):
            return [self.escaped(part) for part in value]
        return self.escaper.escape(value, self._markers) if isinstance(value, str) else value

    def escaped_answer(self, text: str) -> str:
        """An answer keeps the markers of its reasoning and calls, such as <think>, unless they are special."""
        return self.escaper.escape(text, self._of_turns)

    def as_text(self, text: str) -> list[int]:
        return self.chat.encode(text, "\0" * len(text)).ids

    def line(self, line: str, is_first: bool) -> list[int]:
        """Some tokenizers put a space before a text, but none after a line's end."""
        if not is_first:
            end, both = self.as_text("\n"), self.as_text("\n" + line)
            if both[: len(end)] == end:
                return both[len(end) :]
        return self.as_text(line)

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after every text."""
        around = tokenize(self._tokenizer, "a", framed=True)
        own = [at for at, sequence in enumerate(around.sequence_ids) if sequence is not None] or [0]
        return around.ids[: own[0]], around.ids[own[-1] + 1 :]

    def framed(self, ids: Iterable[int]) -> list[int]:
        return [*self.frame[0], *ids, *self.frame[1]]

    def refuse_if_far_too_long(self, text: str, field: str) -> None:
        """Megabytes take seconds and a gigabyte to tokenise. Slicing adds tokens, but never as many again."""
        if self._context is None or len(text) <= max(_SLICE, 2 * self._context):
            return
        tokens = 0
        for end in range(_SLICE, len(text) + 1, _SLICE):
            tokens += len(tokenize(self._tokenizer, text[end - _SLICE : end]))
            if tokens > 2 * self._context:
                cause = f"The prompt is over twice as long as the model's context of {self._context} tokens."
                raise PromptTooLong(cause, field)
