"""Renders chat templates, in Jinja's sandbox as transformers sets it up."""

import copy
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from everkernel._sandbox import OUTPUT_BYTES
from everkernel._sandbox.loops import Resumer
from everkernel._sandbox.rewriting import RESUME, make_loops_resumable, may_change_its_inputs
from everkernel._sandbox.searches import end_searches_early

# The conversations that a process remembers, by number and by their size as JSON.
_REMEMBERED, _REMEMBERED_BYTES = 256, 8 << 20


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


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals |= {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
_PURE_FUNCTIONS = [_ENVIRONMENT.globals[name] for name in ("range", "dict", "namespace", "raise_exception")]


@functools.cache
def _compile(source: str, resumable: bool) -> Callable[[dict[str, Any], Resumer], Iterator[str]]:
    """Gives a function from the variables to the parts of the text."""
    tree = end_searches_early(_ENVIRONMENT.parse(source))
    needs_copies = may_change_its_inputs(tree)
    if resumable and not needs_copies:
        tree = make_loops_resumable(tree)
    # The nodes that were added have neither yet.
    tree.set_lineno(1).set_environment(_ENVIRONMENT)
    template = _ENVIRONMENT.from_string(tree)
    if needs_copies:
        return lambda variables, _: template.generate(copy.deepcopy(variables))
    return lambda variables, resumer: template.generate(variables | {RESUME: resumer.resume})


@dataclass
class _Conversation:
    source: str
    variables: dict[str, Any]
    messages: list[Any] = field(default_factory=list)
    resumer: Resumer = field(default_factory=lambda: Resumer(_ENVIRONMENT, _PURE_FUNCTIONS))
    size: int = 0


class Renderer:
    def __init__(self) -> None:
        self._conversations: dict[int, _Conversation] = {}
        self._size = 0

    def render(
        self, size: int, key: int | None, known: int, messages: list[Any], opening: tuple[str, dict[str, Any]] | None
    ) -> tuple[str, Any]:
        """Adds `messages` to the `known` ones of the conversation `key`, or begins one from its template and variables.

        The outcome "text" has how many characters of the conversation's last text stay, and what follows them.
        """
        chat = self._forget(key)
        if opening is not None:
            chat = _Conversation(*opening)
        if chat is None or len(chat.messages) != known:
            return "unknown", None
        chat.messages = chat.messages + messages
        try:
            generate, output = _compile(chat.source, key is not None), chat.resumer.begin()
            for part in generate(chat.variables | {"messages": chat.messages}, chat.resumer):
                if len(part) > OUTPUT_BYTES or output.write(part) > OUTPUT_BYTES:
                    return "output", None
            reply = chat.resumer.end()
        except MemoryError:
            return "memory", None
        except (TemplateSyntaxError, SyntaxError) as error:
            return "damaged", str(error)[:1000]
        except Exception as error:  # A template is a program, and may fail in any way.
            return "refused", str(error)[:1000] or type(error).__name__
        if key is not None:
            chat.size += size
            self._remember(key, chat)
        return "text", reply

    def _forget(self, key: int | None) -> _Conversation | None:
        chat = None if key is None else self._conversations.pop(key, None)
        self._size -= chat.size if chat else 0
        return chat

    def _remember(self, key: int, chat: _Conversation) -> None:
        self._conversations[key] = chat
        self._size += chat.size
        while len(self._conversations) > _REMEMBERED or self._size > _REMEMBERED_BYTES:
            self._forget(next(iter(self._conversations)))
