"""Chat templates. They come with the checkpoint, so they run in a sandbox, set up as transformers sets up its own."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from everkernel._checkpoint import read_json
from everkernel._errors import UserError

Message = dict[str, str]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only has to pass them on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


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


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        functions = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        try:
            self._template = environment.from_string(source, globals=functions | special_tokens)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise UserError(f"The model's chat template is damaged ({error}). `generate --raw` needs none.") from error

    def render(self, messages: list[Message]) -> str:
        """The conversation as text, up to where the assistant's next answer begins."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise UserError(f"The model's chat template refused the conversation: {error}") from error
