"""All that is decided about a request before it is put in line. Working it out changes nothing."""

import secrets
from collections.abc import Mapping
from typing import Any

from everkernel._decoder import Decoder
from everkernel._errors import Error
from everkernel._request import RequestOptions
from everkernel.text._errors import InvalidRequest, PromptTooLong
from everkernel.text._formats import Format
from everkernel.text._grammar import CONSTRAINTS, Grammar, Reasoning, needs_grammar
from everkernel.text._options import whole_number
from everkernel.text._parsers import HarmonyParser, Parser, TagParser
from everkernel.text._prompt import TRANSCRIPT_STOP
from everkernel.text._results import Limit
from everkernel.text._settings import GenerationConfig
from everkernel.text._tokenizer import Tokenizer
from everkernel.text._tools import choose_tools

_MOST_ANSWERS = 128
# So many of a prompt's last tokens tell how its text goes on, and whether it has opened the reasoning.
_TAIL = 16


def _reasoning_after(tokenizer: Tokenizer, form: Format, ids: list[int]) -> Reasoning:
    thinking = form.thinking
    for at in range(len(ids) - 1, max(len(ids) - _TAIL, 0) - 1, -1):
        if thinking and ids[at] in (form.ids[thinking.open], form.ids[thinking.close]):
            is_open, rest = ids[at] == form.ids[thinking.open], tokenizer.decode(ids[at + 1 :]).strip()
            if rest in ("", thinking.label.strip()):
                return "open" if is_open else "closed"
            break
    return "optional"


class Plan:
    def __init__(
        self, decoder: Decoder, tokenizer: Tokenizer, config: GenerationConfig, given: Mapping[str, Any]
    ) -> None:
        """Checks the options. `set_prompt` comes next."""
        self.decoder, self.tokenizer, self._given = decoder, tokenizer, given
        self.settings = config.choose(given)
        self.count = whole_number("n", given.get("n", 1), 1, _MOST_ANSWERS)
        self.tools = choose_tools(given)
        self._needs_grammar = needs_grammar(given, self.tools)
        self._seed = self.settings.options.get("seed", secrets.randbits(53)) or 0
        self.wants_scores = bool(given.get("log_probability") or given.get("top_count"))

    def set_prompt(self, ids: list[int], *, is_chat: bool) -> None:
        info, tokenizer, given = self.decoder.model.info, self.tokenizer, self._given
        self.ids = ids
        self.written: list[int] = []
        self._fit("messages" if is_chat else "prompt")
        if not is_chat and (unused := [name for name in ("tools", "variables") if given.get(name)]):
            raise InvalidRequest(f"`{unused[0]}` needs messages, but this prompt is continued as it is.", unused[0])
        form = tokenizer._format if is_chat else None
        self._reasoning = _reasoning_after(tokenizer, form, ids) if form else "closed"
        self._format = form if given.get("parse", True) else None
        self.markers = {at: marker for marker, at in self._format.ids.items()} if self._format else {}

        # Some chat models name the token that ends a turn only in their tokenizer's files.
        ends = {*info.eos_ids, tokenizer.eos_id, *(form.ends if form else ())}
        self.stop_ids = sorted(at for at in ends if at is not None and at < info.vocabulary)
        self.hidden = tokenizer._hidden.union(self.stop_ids)
        self.context = [] if is_chat else [token for token in ids[-_TAIL:] if token not in self.hidden]
        self.stops = self.settings.stops + ([TRANSCRIPT_STOP] if is_chat and not tokenizer.has_template else [])
        self.grammar: Grammar | None = None
        if self._needs_grammar:
            # Reasoning that is not told apart would be part of the text, and so break its schema.
            form, vocabulary = form if self.tools.callable else self._format, tokenizer._for_grammars
            self.grammar = Grammar(given, self.tools, form, self._reasoning, vocabulary, tokenizer._sandbox)
            # A grammar sees the space that begins a token, so the text must have it too.
            self.context = tokenizer._letter
            self.stops = [] if given.keys() & CONSTRAINTS or self.tools.must_call else self.stops

    def resume(self, written: list[int]) -> None:
        """After `set_prompt`: the answer goes on after these tokens of it, which another Engine has delivered."""
        if written and self.grammar is not None:
            raise Error("An answer that is held to a grammar cannot go on at another replica.")
        self.ids, self.written = self.ids + written, written
        self._max_tokens: int = max(self._max_tokens - len(written), 0)

    def seed(self, index: int) -> int:
        return (self._seed + index) % 2**64

    def options(self, index: int) -> RequestOptions:
        options = self.settings.options.copy()
        options.update({"max_tokens": self._max_tokens, "seed": self.seed(index)})
        if not options.get("ignore_eos"):
            options["stop_ids"] = self.stop_ids
        if self.wants_scores:
            options["log_probability"] = True
        if self.grammar is not None:
            options["lock_step"] = "tokens"
        if index > 0:
            options.pop("score_prompt", None)
        return options

    def parser(self) -> Parser:
        if self._format is not None and self._format.calls == "harmony":
            return HarmonyParser(self.stops, self.tools)
        if self._format is not None and (self._format.thinking or self.tools.callable):
            return TagParser(self.stops, self.tools, self._format, self._reasoning == "open")
        return Parser(self.stops, self.tools)

    def _fit(self, field: str) -> None:
        """The Decoder refuses a request whose longest answer would not fit in its cache."""
        longest, asked = self.decoder.max_length(), self.settings.max_tokens
        room = longest - len(self.ids)
        space: Limit = "cache" if longest < self.decoder.model.info.context else "context"
        if not self.ids:
            raise InvalidRequest("The prompt is empty. Give the model some text to continue.", field)
        if room < (asked != 0):
            where = "the cache" if space == "cache" else "the model's context"
            cause = f"The prompt has {len(self.ids)} tokens, which leaves no room in {where} of {longest} tokens."
            cure = "Shorten it, or raise cache_tokens (--cache-tokens)." if space == "cache" else "Shorten it."
            raise PromptTooLong(f"{cause} {cure}", field)
        self._max_tokens = room if asked is None else min(asked, room)
        self.limit: Limit = "max_tokens" if self._max_tokens == asked else space
