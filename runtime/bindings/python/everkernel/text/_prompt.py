"""The token ids of a conversation, to which messages can be added."""

from collections.abc import Mapping, Sequence
from typing import Any

from everkernel.text._encoder import Encoder, checked_json
from everkernel.text._errors import InvalidRequest
from everkernel.text._formats import Format
from everkernel.text._markers import Encoded
from everkernel.text._messages import for_template, read_messages
from everkernel.text._options import Message
from everkernel.text._template import ChatTemplate, Rendering
from everkernel.text._tools import Tool

# A model without a template continues a plain transcript, until it begins to speak for the user.
TRANSCRIPT_STOP = "\nUser:"


def _checked_variables(given: object, template: ChatTemplate | None) -> dict[str, Any]:
    variables = checked_json({} if given is None else given, "variables")
    if not isinstance(variables, dict):
        raise InvalidRequest("`variables` takes a mapping from names to values.", "variables")
    if template is not None and (taken := sorted(variables.keys() & template.reserved_names)):
        raise InvalidRequest(f"The template's `{taken[0]}` is not the caller's to set.", "variables")
    return variables


class ChatPrompt:
    """If it `grows`, adding messages costs the same however many came before. After an exception, use it no more."""

    def __init__(
        self,
        encoder: Encoder,
        template: ChatTemplate | None,
        form: Format,
        tools: list[Tool],
        variables: Mapping[str, Any] | None,
        *,
        grows: bool = False,
    ) -> None:
        self._encoder, self._format = encoder, form
        self.tools, self.variables = tools, _checked_variables(variables, template)
        given = dict(self.variables)
        if tools and form.template_has_tools:
            given["tools"] = [tool.for_template(form.needs_descriptions) for tool in tools]
        self._rendering = Rendering(template, encoder.escaped(given), grows=grows) if template else None
        self._is_empty = True
        self._encoded = Encoded()
        self._transcript = list(encoder.frame[0])

    def add(self, messages: Sequence[Message]) -> Encoded:
        read, functions = read_messages(messages), [tool.function for tool in self.tools if self._is_empty]
        if self._rendering is None:
            self._encoded = self._add_lines(for_template(read, self._format, functions))
        else:
            escaped = for_template([*map(self._escaped, read)], self._format, self._encoder.escaped(functions))
            text, mask = self._encoder.escaper.restore(self._rendering.add(escaped))
            self._encoder.refuse_if_far_too_long(text[len(self._encoded.text) :], "messages")
            self._encoded = self._encoder.chat.encode(text, mask, self._encoded)
        self._is_empty = False
        return self._encoded

    def _escaped(self, message: Message) -> dict[str, Any]:
        encoder, role = self._encoder, message["role"]
        content = (encoder.escaped_answer if role == "assistant" else encoder.escaped)(message["content"])
        escaped: dict[str, Any] = encoder.escaped({**message, "content": ""})
        return escaped | {"role": role, "content": content}

    def _add_lines(self, messages: Sequence[Message]) -> Encoded:
        lines = [f"{message['role'].title()}: {message['content'].strip()}".rstrip() + "\n" for message in messages]
        self._encoder.refuse_if_far_too_long("".join(lines), "messages")
        kept = 0 if self._is_empty else len(self._transcript)
        for at, line in enumerate(lines):
            self._transcript += self._encoder.line(line, self._is_empty and at == 0)
        ending = self._encoder.line("Assistant:", False) + self._encoder.frame[1]
        return Encoded(ids=self._transcript + ending, kept=kept)
