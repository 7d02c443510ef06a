"""Keeps the text of messages apart from the markers, such as <|im_end|>, with which a template frames them.

A template gives one string, in which the two look alike. So a marker's spelling in a message passes through it as an
escape, and is then put back, beside a mask that shows where:

    message   Say <|end|>
    rendered  <|user|>Say 83...0000000<|end|>
    text      <|user|>Say <|end|><|end|>
    mask      <|user|>Say .......<|end|>
"""

import bisect
import functools
import re
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenizers import AddedToken, Encoding, Tokenizer, models

_INDEX_DIGITS = 7


def tokenize(tokenizer: Tokenizer, text: str, *, framed: bool = False) -> Encoding:
    """Unlike `Tokenizer.encode`, it lets other threads run meanwhile."""
    encoding: Encoding = tokenizer.encode_batch([text], add_special_tokens=framed)[0]
    return encoding


def _unguessable() -> str:
    # Digits pass through every filter that templates use: trim, lower, tojson.
    return str(10**19 + secrets.randbelow(9 * 10**19))


class Markers:
    def __init__(self, tokens: dict[int, AddedToken], *, initials: bool = False) -> None:
        """With `initials`, the sign that begins a marker is found wherever it stands."""
        self.tokens = tokens
        spellings = [token.content for token in tokens.values()]
        if initials:
            spellings += {text[0] for text in spellings if not (text[0].isalnum() or text[0].isspace())}
        # With no vocabulary, a tokenizer is a quick search for many strings at once.
        self._search = Tokenizer(models.BPE())
        self._search.add_special_tokens(spellings)
        self._beginnings = {text[:end] for text in spellings for end in range(1, len(text))}
        self._initials = {text[0] for text in spellings}
        self._longest = max(map(len, spellings), default=0)

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        """Where `text` spells a marker, or ends with the beginning of one, which the next message could complete."""
        if not any(initial in text for initial in self._initials):
            return
        last = 0
        for start, last in tokenize(self._search, text).offsets:
            yield start, last
        end = len(text.rstrip())
        for start in range(max(last, end - self._longest), end):
            if text[start:end] in self._beginnings:
                yield start, end
                return


class Escaper:
    def __init__(self) -> None:
        self._prefix = _unguessable()
        self._indexes: dict[str, int] = {}
        self._lock = threading.Lock()

    def escape(self, text: str, markers: Markers) -> str:
        parts, done = [], 0
        for start, end in markers.find(text):
            with self._lock:
                index = self._indexes.setdefault(text[start:end], len(self._indexes))
            parts += [text[done:start], f"{self._prefix}{index:0{_INDEX_DIGITS}}"]
            done = end
        return "".join(parts) + text[done:]

    def restore(self, rendered: str) -> tuple[str, str]:
        """The text, and its mask."""
        if self._prefix not in rendered:
            return rendered, rendered
        spellings = list(self._indexes)
        escape = re.compile(f"{self._prefix}([0-9]{{{_INDEX_DIGITS}}})")
        text = escape.sub(lambda match: spellings[int(match[1])], rendered)
        return text, escape.sub(lambda match: "\0" * len(spellings[int(match[1])]), rendered)


class _Found(NamedTuple):
    """A marker of the template's: its characters, and its place among the ids."""

    start: int
    end: int
    position: int


@dataclass
class Encoded:
    """A text and its tokens. The first `kept` of them are those of the text before."""

    text: str = ""
    mask: str = ""
    ids: list[int] = field(default_factory=list)
    cuts: list[_Found] = field(default_factory=list)
    kept: int = 0


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, markers: Markers) -> None:
        self._tokenizer = tokenizer
        self._markers = markers.tokens
        # An added token of `plain`, which no text has.
        self.separator = f"\U0010fffd{_unguessable()}"

    def encode(self, text: str, mask: str, before: Encoded | None = None) -> Encoded:
        """A marker counts only where `mask` spells it too. What precedes the last one shared with `before` is kept."""
        old = before or Encoded()

        def differs(cut: _Found) -> bool:
            return not (text.startswith(old.text[: cut.end]) and mask.startswith(old.mask[: cut.end]))

        kept = bisect.bisect_left(old.cuts, True, key=differs)
        start, _, position = old.cuts[kept - 1] if kept > 0 else (0, 0, 0)
        ids, cuts = old.ids[:position], old.cuts[: max(kept - 1, 0)]

        encoding = tokenize(self._tokenizer, text[start:])
        done, run, is_forged = start, [], False
        for token, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            marker = self._markers.get(token)
            if marker is None or marker.content not in mask[start + begin : start + end]:
                run.append(token)
                is_forged |= marker is not None
                continue
            ids += self._as_text(text[done : start + begin], done == 0) if is_forged else run
            # Whether the other kinds match depends on the text before them.
            if not (marker.normalized or marker.single_word or marker.lstrip):
                cuts.append(_Found(start + begin, start + end, len(ids)))
            ids.append(token)
            done, run, is_forged = start + end, [], False
        ids += self._as_text(text[done:], done == 0) if is_forged else run
        return Encoded(text, mask, ids, cuts, position)

    def _as_text(self, text: str, is_first: bool) -> list[int]:
        ids = []
        for token in self._without_markers(text, is_first):
            # A vocabulary may have a marker as an ordinary piece too.
            letters = self._markers[token].content if token in self._markers and token != self._unknown else ""
            ids += [part for letter in letters for part in self._without_markers(letter, False)] or [token]
        return ids

    def _without_markers(self, text: str, is_first: bool) -> list[int]:
        # Some tokenizers put a space before a text, but not after a marker. The separator stands in for that marker.
        ids: list[int] = tokenize(self.plain, text if is_first else self.separator + text).ids
        return ids if is_first else ids[1:]

    @functools.cached_property
    def _unknown(self) -> int | None:
        """The id of a character that the vocabulary lacks, if there is one."""
        ids = self._without_markers("\U0010fffc", False)
        return next((token for token in ids if token in self._markers), None)

    @functools.cached_property
    def plain(self) -> Tokenizer:
        """A copy for which every marker is special, and no text makes one."""
        plain: Tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        plain.add_special_tokens([token.content for token in self._markers.values()])
        plain.add_tokens([AddedToken(self.separator, normalized=False)])
        plain.encode_special_tokens = True
        return plain
