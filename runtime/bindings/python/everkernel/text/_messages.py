"""From messages in OpenAI's form to those that a model's template expects."""

import json
import reprlib
from collections.abc import Iterator
from typing import Any

from everkernel.text._encoder import checked_json
from everkernel.text._errors import InvalidRequest
from everkernel.text._formats import CALL_TAGS, Format

# Some templates spell a special token around the role, so no other may reach them.
_ROLES = ("system", "developer", "user", "assistant", "tool")

_TOOLS_IN_WORDS = """\
You can call these functions:
{}

To call one, reply with nothing but {{"name": the function's name, "parameters": an object with its arguments}}."""


def _bad(cause: str) -> InvalidRequest:
    return InvalidRequest(cause, "messages")


def _text_of(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise _bad(f"A message's content is a string or a list of parts, not {reprlib.repr(content)}.")
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise _bad(f'A part of a message must be {{"type": "text", "text": ...}}, not {reprlib.repr(part)}.')
    return "\n".join(part["text"] for part in content)


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise _bad(f"A tool call needs its function's name, but one is {reprlib.repr(call)}.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise _bad(f"The arguments of a call of {function['name']} are not JSON ({error}).") from error
    if not isinstance(arguments, dict):
        raise _bad(f"The arguments of a call of {function['name']} are no JSON object.")
    function = {"name": function["name"], "arguments": checked_json(arguments, "messages")}
    return {**({"id": call["id"]} if "id" in call else {}), "type": "function", "function": function}


def _read_message(given: object) -> dict[str, Any]:
    if not isinstance(given, dict) or given.get("role") not in _ROLES:
        raise _bad(f"A message is a mapping whose role is one of {', '.join(_ROLES)}, not {reprlib.repr(given)}.")
    # Templates ask whether a key is there, and not whether it has a value.
    message = {key: value for key, value in given.items() if value is not None}
    message["content"] = _text_of(message.get("content"))
    if "reasoning" in message:
        message.setdefault("reasoning_content", message.pop("reasoning"))
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list) or message["role"] != "assistant":
            raise _bad("tool_calls is a list, in a message of the assistant's.")
        message["tool_calls"] = [_read_call(call) for call in calls]
    return message


def read_messages(given: object) -> list[dict[str, Any]]:
    """A copy, in which contents are strings and the arguments of calls are mappings."""
    messages = checked_json(given, "messages")
    if not (isinstance(messages, list) and messages):
        raise _bad("A conversation is a list of one message or more.")
    return [_read_message(message) for message in messages]


def _one_call_each(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Turns a message with several calls into one for each, followed by its result."""
    left = messages[::-1]
    while left:
        message = left.pop()
        if len(calls := message.get("tool_calls", [])) < 2:
            yield message
            continue
        results = []
        while left and left[-1]["role"] == "tool":
            results.append(left.pop())
        places = {str(call.get("id")): at for at, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))
        for at, call in enumerate(calls):
            yield (message if at == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
            yield from results[at : at + 1]
        yield from results[len(calls) :]


def _write_out_calls(message: dict[str, Any], form: Format) -> None:
    for call in message.pop("tool_calls", ()):
        function = call["function"]
        if form.calls == "qwen":
            opening, closing = CALL_TAGS["qwen"]
            written = f"{opening}\n{json.dumps(function, ensure_ascii=False)}\n{closing}"
        else:
            written = json.dumps({"name": function["name"], "parameters": function["arguments"]}, ensure_ascii=False)
        message["content"] = f"{message['content']}\n{written}".lstrip()


def for_template(messages: list[dict[str, Any]], form: Format, functions: list[Any]) -> list[dict[str, Any]]:
    """What a template would pass over is put into words. `functions` come with the first messages alone."""
    if not form.parallel_calls:
        messages = list(_one_call_each(messages))
    for message in messages:
        if message["role"] == "developer" and not form.template_has_developer:
            message["role"] = "system"
        # That template refuses a call that has both.
        if form.calls == "harmony" and "reasoning_content" in message and not message["content"]:
            message.setdefault("thinking", message["reasoning_content"])
        if not form.template_has_calls:
            _write_out_calls(message, form)
        if message["role"] == "tool" and not form.template_has_tools:
            message |= {"role": "user", "content": f"The function returned: {message['content']}"}
    if functions and not form.template_has_tools:
        # Not in a system message of its own, which some templates refuse.
        listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        messages[0]["content"] = f"{_TOOLS_IN_WORDS.format(listed)}\n\n{messages[0]['content']}"
    return messages
