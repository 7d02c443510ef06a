"""Turns text and conversations into the token ids that a checkpoint expects."""

import codecs
from pathlib import Path
from typing import Any

import tokenizers

from everkernel._checkpoint import read_json
from everkernel._errors import UserError
from everkernel._template import ChatTemplate, Message, find_template

# A model without a template continues a plain transcript, until it begins to speak for the user.
TRANSCRIPT_STOP = "\nUser:"


def _special_tokens(folder: Path, config: dict[str, Any], defaults: dict[str, str]) -> dict[str, str]:
    # A token that is null stays so: Qwen has no first token, though its config.json has an id for one.
    config = defaults | config
    # Only in checkpoints from before `added_tokens_decoder` does the separate map count.
    if "added_tokens_decoder" not in config:
        config = config | read_json(folder / "special_tokens_map.json")
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        config = config | extra
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str)}


class Tokenizer:
    def __init__(self, folder: Path, *, use_template: bool = True) -> None:
        file = folder / "tokenizer.json"
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        except FileNotFoundError as error:
            raise UserError(
                f"{folder} has no tokenizer.json. Give --model a checkpoint that has one. If this one has a tokenizer "
                "in an older form, load that with transformers' AutoTokenizer and call save_pretrained."
            ) from error
        except ValueError as error:
            raise UserError(f"{file} is damaged ({error}). Download it again.") from error
        # Settings left over from training would silently cut or pad the prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        config = read_json(folder / "tokenizer_config.json")
        defaults = {} if config.get("tokenizer_class") else self._tokens_of_model(folder)
        special_tokens = _special_tokens(folder, config, defaults)
        source = find_template(folder, config) if use_template else None
        self._template = ChatTemplate(source, special_tokens) if source else None
        self.has_template = self._template is not None
        self.eos_id: int | None = self._tokenizer.token_to_id(special_tokens.get("eos_token", ""))

    def encode(self, text: str) -> list[int]:
        """With whatever the tokenizer puts around a text, such as a first token."""
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: list[Message]) -> list[int]:
        if self._template is not None:
            return self._encode(self._template.render(messages), add_special_tokens=False)
        lines = [f"{message['role'].title()}: {message['content'].strip()}\n" for message in messages]
        return self.encode("".join(lines) + "Assistant:")

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def _tokens_of_model(self, folder: Path) -> dict[str, str]:
        """For a tokenizer that, like GPT-2's, leaves its class and so its first and last token to the model."""
        config = read_json(folder / "config.json")
        ids = {name: config.get(f"{name}_id") for name in ("bos_token", "eos_token")}
        added = self._tokenizer.get_added_tokens_decoder()
        return {name: added[at].content for name, at in ids.items() if isinstance(at, int) and at in added}

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError("The prompt is not valid UTF-8. Convert it, for example with iconv.") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
