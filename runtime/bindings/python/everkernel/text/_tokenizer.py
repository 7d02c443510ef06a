"""Turns text into the token ids that a checkpoint expects, and ids back into text."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer

from everkernel._files import stated_context
from everkernel._sandbox.pool import Sandbox
from everkernel._tasks import PathLike
from everkernel.text._detokenizer import INCOMPLETE
from everkernel.text._encoder import Encoder, checked_text
from everkernel.text._errors import InvalidRequest
from everkernel.text._formats import choose_format
from everkernel.text._markers import Markers, tokenize
from everkernel.text._options import Message
from everkernel.text._prompt import ChatPrompt
from everkernel.text._template import ChatTemplate, find_template
from everkernel.text._tokenizer_files import load_tokenizer
from everkernel.text._tools import read_tools


def _is_marker_in(template: str, token: str) -> bool:
    """Words and spaces are text, even if a tokenizer lists them among its added tokens."""
    return token in template and not all(letter.isalnum() or letter.isspace() for letter in token)


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Any thread may call any method."""

    def __init__(self, folder: PathLike, *, use_template: bool = True) -> None:
        self.folder = Path(folder)
        files = load_tokenizer(self.folder)
        self._tokenizer = files.tokenizer
        self.notes = files.notes
        self.eos_id: int | None = self._tokenizer.token_to_id(files.named_tokens.get("eos_token", ""))

        source = (find_template(self.folder, files.config) if use_template else None) or ""
        self._sandbox = Sandbox()
        self._template = ChatTemplate(source, files.named_tokens, self._sandbox) if source else None
        self.has_template = self._template is not None

        added = self._tokenizer.get_added_tokens_decoder()
        self._bytes: dict[int, bytes] = {at: token.content.encode() for at, token in added.items()}
        self._hidden = {at for at, token in added.items() if token.special}
        ids = {token.content: at for at, token in added.items()}
        self._format = choose_format(source, self.template_reads("tools"), ids)

        named = files.named_tokens.values()
        special = {at: token for at, token in added.items() if token.special or token.content in named}
        # Some checkpoints do not call the tokens that begin their turns special. Others, like <think>, a model writes.
        of_template = {at: token for at, token in added.items() if _is_marker_in(source, token.content)}
        of_format = {at: added[at] for at in self._format.ids.values()}
        # A template that deletes words from a message, as SmolLM3's does, could join two halves of a marker.
        markers = Markers(special | of_template | of_format, initials="replace" in source)
        of_turns = special | {at: token for at, token in of_template.items() if at not in of_format}
        self._encoder = Encoder(self._tokenizer, Markers(of_turns), markers, stated_context(self.folder))

    def template_reads(self, variable: str) -> bool:
        return self._template is not None and variable in self._template.names

    def encode_raw(self, text: str) -> list[int]:
        """The spelling of a special token becomes that token. The tokenizer may add others, such as a first token."""
        self._encoder.refuse_if_far_too_long(checked_text(text), "prompt")
        return list(tokenize(self._tokenizer, text, framed=True).ids)

    def encode_text(self, text: str) -> list[int]:
        """Like `encode_raw`, but all of `text` is ordinary text."""
        self._encoder.refuse_if_far_too_long(checked_text(text), "prompt")
        return self._encoder.framed(self._encoder.as_text(text))

    def encode_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The conversation, up to where the assistant's next answer begins. Only the template makes special tokens."""
        return ChatPrompt(self._encoder, self._template, self._format, read_tools(tools), variables).add(messages).ids

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out."""
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=False)
        return text

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        text = self.decode([*self._letter, token])[len(self.decode(self._letter)) :]
        if INCOMPLETE in text:
            with contextlib.suppress(InvalidRequest):
                # llguidance takes this one byte for its own mark of a special token, and leaves it out.
                return self._for_grammars.decode_bytes([token]) or b"\xff"
        return text.encode()

    def _warm_up(self) -> None:
        """Makes what else a request may need. That holds the GIL, for a second with a large vocabulary."""
        with contextlib.suppress(InvalidRequest):
            _ = self._for_grammars

    @functools.cached_property
    def _letter(self) -> list[int]:
        """A context after which a token keeps its leading space."""
        return list(tokenize(self._tokenizer, "a").ids)

    @property
    def _for_grammars(self) -> LLTokenizer:
        if isinstance(self._vocabulary, str):
            raise InvalidRequest(f"llguidance cannot hold answers to a grammar with this tokenizer: {self._vocabulary}")
        return self._vocabulary

    @functools.cached_property
    def _vocabulary(self) -> LLTokenizer | str:
        """No grammar's text can have a marker. The end token is one of our own, since a model may have many or none."""
        plain = self._encoder.chat.plain
        try:
            return LLTokenizer(plain.to_str(), eos_token=plain.token_to_id(self._encoder.chat.separator))
        except ValueError as error:
            return str(error)[:200]
