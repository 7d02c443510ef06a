"""Chat templates. They come with the checkpoint, so they run in a sandbox."""

import itertools
from pathlib import Path
from typing import Any

from jinja2 import Environment

from everkernel._errors import UserError
from everkernel._files import read_json
from everkernel._sandbox import MEMORY_BYTES, OUTPUT_BYTES, SECONDS
from everkernel._sandbox.pool import Sandbox
from everkernel.text._errors import InvalidRequest, PromptTooLong

_FAILURES = {
    "damaged": "is damaged ({}). A raw prompt needs none.",
    "refused": "refused the conversation: {}",
    "time": f"ran for longer than its limit of {SECONDS} s. A raw prompt needs none.",
    "memory": f"took more than its limit of {MEMORY_BYTES >> 20} MiB of memory. A raw prompt needs none.",
    "output": f"wrote more than its limit of {OUTPUT_BYTES >> 20} MiB. A raw prompt needs none.",
    "ended": "could not be rendered: its process ended with status {}.",
}
_FUNCTIONS = {"raise_exception", "strftime_now", *Environment().globals}
_KEYS = itertools.count()


def _default_template(config: dict[str, Any]) -> str | None:
    entry = config.get("chat_template")
    if isinstance(entry, list):
        entry = {str(named.get("name")): named.get("template") for named in entry if isinstance(named, dict)}
    if isinstance(entry, dict):
        entry = entry.get("default")
    return entry if isinstance(entry, str) and entry else None


def find_template(folder: Path, tokenizer_config: dict[str, Any]) -> str | None:
    """The source of a checkpoint's default template, if it has one."""
    for file in folder / "additional_chat_templates/default.jinja", folder / "chat_template.jinja":
        try:
            # A byte order mark would become the prompt's first token.
            return file.read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            continue
        except UnicodeDecodeError as error:
            raise UserError(f"{file} is not UTF-8 text. Save it as that, or download it again.") from error
    # A multimodal model may keep it only with its processor.
    return (
        _default_template(tokenizer_config)
        or _default_template(read_json(folder / "processor_config.json"))
        or _default_template(read_json(folder / "chat_template.json"))
    )


def _explain(outcome: str, cause: object) -> str:
    return f"The model's chat template {_FAILURES[outcome].format(cause)}"


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], sandbox: Sandbox) -> None:
        self.source, self.sandbox = source, sandbox
        self.variables = {**special_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
        self.reserved_names = {*self.variables, "messages", *_FUNCTIONS} - {"documents"}
        # A template may refuse an empty conversation, but any other failure shows now, before a long download.
        outcome, cause = sandbox.ask("render", None, 0, [], [source, self.variables])
        if outcome not in ("text", "refused"):
            raise UserError(_explain(outcome, cause))
        self.names = {text for _, kind, text in Environment().lex(source) if kind == "name"}


class Rendering:
    """The text of one conversation. If it `grows`, the sandbox remembers it, and is sent only the new messages."""

    def __init__(self, template: ChatTemplate, variables: dict[str, Any], *, grows: bool = False) -> None:
        self._sandbox = template.sandbox
        self._opening = [template.source, template.variables | variables]
        self._key = next(_KEYS) if grows else None
        self._messages: list[Any] = []
        self._text = ""

    def add(self, messages: list[Any]) -> str:
        """The whole text, up to where the assistant's next answer begins. After an exception, use it no more."""
        outcome, value, known = "unknown", None, len(self._messages)
        self._messages += messages
        if known > 0:
            outcome, value = self._sandbox.ask("render", self._key, known, messages, None)
        if outcome == "unknown":
            outcome, value = self._sandbox.ask("render", self._key, 0, self._messages, self._opening)
        if outcome != "text":
            raise (PromptTooLong if outcome == "output" else InvalidRequest)(_explain(outcome, value), "messages")
        assert value is not None
        kept: int = value[0]
        rest: str = value[1]
        self._text = self._text[:kept] + rest
        return self._text
