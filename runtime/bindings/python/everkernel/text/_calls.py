"""Reads the text of a tool call. Each function raises ValueError unless it is a whole call of one of the tools."""

import contextlib
import json
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from everkernel.text._results import ToolCall
from everkernel.text._tools import Tool

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_GEMMA_HEAD = re.compile(r"\s*call:([^\s{]+)\s*")
_GEMMA_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:][^{}\[\],:]*):")
_BETWEEN_CALLS = re.compile(r"[\s;]*")
# Qwen's template writes these as Python does.
_CONSTANTS = {"True": True, "False": False, "None": None}


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _finite(number: str) -> float:
    """JSON allows 1e999, but has no way to write the infinity that Python would make of it."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_refuse, strict=False)


def _call(name: object, arguments: object, tools: Mapping[str, Tool]) -> ToolCall:
    if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
        raise ValueError(name)
    return ToolCall(f"call_{secrets.token_hex(12)}", name, arguments)


def _from_object(value: object, tools: Mapping[str, Tool]) -> ToolCall:
    if not (isinstance(value, dict) and value.keys() <= {"type", "name", "arguments", "parameters"}):
        raise ValueError(value)
    arguments = value.get("arguments", value.get("parameters", {}))
    return _call(value.get("name"), _JSON.decode(arguments) if isinstance(arguments, str) else arguments, tools)


def json_calls(text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
    """{"name": "f", "parameters": {"a": 1}}, once or more, and perhaps in a Markdown fence."""
    text, at = text.strip().removeprefix("```json").removesuffix("```").strip(), 0
    calls: list[ToolCall] = []
    while at < len(text) or not calls:
        value, end = _JSON.raw_decode(text, at)
        calls.append(_from_object(value, tools))
        at = between.end() if (between := _BETWEEN_CALLS.match(text, end)) else end
    return calls


def _may_be_text(schema: object) -> bool:
    if not isinstance(schema, dict):
        return False
    kinds, choices, values = schema.get("type"), schema.get("anyOf", schema.get("oneOf")), schema.get("enum")
    return (
        "string" in (kinds if isinstance(kinds, list) else [kinds])
        or (isinstance(choices, list) and any(map(_may_be_text, choices)))
        or (isinstance(values, list) and all(isinstance(value, str) for value in values))
    )


def _typed(text: str, schema: object) -> Any:
    """Strings have no quotes, so only the schema can tell "12" from 12."""
    if not _may_be_text(schema):
        with contextlib.suppress(ValueError):
            return _CONSTANTS[text] if text in _CONSTANTS else _JSON.decode(text)
    return text


def qwen_call(text: str, tools: Mapping[str, Tool]) -> ToolCall:
    """{"name": "f", "arguments": {"a": 1}}, or <function=f><parameter=a>1</parameter></function>."""
    if not (function := _FUNCTION.fullmatch(text)):
        return _from_object(_JSON.decode(text), tools)
    call, body, at = _call(function[1], {}, tools), function[2].strip(), 0
    schemas = tools[call.name].parameters.get("properties")
    while at < len(body):
        if not (parameter := _PARAMETER.match(body, at)):
            raise ValueError(body)
        schema = schemas.get(parameter[1]) if isinstance(schemas, dict) else None
        call.arguments[parameter[1]], at = _typed(parameter[2], schema), parameter.end()
    return call


def gemma_call(parts: Sequence[str], tools: Mapping[str, Tool]) -> ToolCall:
    """call:f{a:1,b:<|"|>text<|"|>}, cut at each quote token. The arguments may also be JSON."""
    if not (head := _GEMMA_HEAD.match(parts[0])) or len(parts) % 2 == 0:
        raise ValueError(parts)
    parts = [parts[0][head.end() :], *parts[1:]]
    if len(parts) == 1:
        with contextlib.suppress(ValueError):
            return _call(head[1], _JSON.decode(parts[0]), tools)
    as_json = (
        json.dumps(part) if at % 2 else _GEMMA_KEY.sub(lambda key: f"{json.dumps(key[1].strip())}:", part)
        for at, part in enumerate(parts)
    )
    return _call(head[1], _JSON.decode("".join(as_json)), tools)


def harmony_call(recipient: str, text: str, tools: Mapping[str, Tool]) -> ToolCall:
    return _call(recipient.removeprefix("functions."), _JSON.decode(text), tools)
