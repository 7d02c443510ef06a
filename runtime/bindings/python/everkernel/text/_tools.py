"""Tools, and which of them an answer may or must call."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from everkernel.text._encoder import checked_json
from everkernel.text._errors import InvalidRequest

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    name: str
    function: dict[str, Any]

    @property
    def parameters(self) -> dict[str, Any]:
        """The schema of a call's arguments, which are always an object."""
        return {"type": "object"} | (self.function.get("parameters") or _NO_PARAMETERS)

    @property
    def is_strict(self) -> bool:
        return bool(self.function.get("strict"))

    def for_template(self, needs_description: bool = False) -> dict[str, Any]:
        """Some templates fail on a tool that lacks these."""
        lacking = {
            "parameters": {"type": "object", "properties": {}},
            **({"description": ""} if needs_description else {}),
        }
        return {"type": "function", "function": self.function | lacking | self.function}


def _read_tool(entry: object) -> Tool:
    if not isinstance(entry, dict) or entry.pop("type", "function") != "function":
        raise InvalidRequest('A tool is a mapping whose type is "function".', "tools")
    function = entry.get("function", entry)
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        cause = f"A tool's name has 1 to 128 letters, digits and signs out of _.-, but one is {reprlib.repr(name)}."
        raise InvalidRequest(cause, "tools")
    function = {key: value for key, value in function.items() if value is not None}
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise InvalidRequest(f"The parameters of the tool {name} must be the JSON Schema of an object.", "tools")
    return Tool(name, function)


def read_tools(given: object) -> list[Tool]:
    entries = checked_json([] if given is None else given, "tools")
    if not isinstance(entries, list):
        raise InvalidRequest("`tools` takes a list.", "tools")
    tools: dict[str, Tool] = {}
    for tool in map(_read_tool, entries):
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequest(f"Two tools have the name {tool.name}.", "tools")
    return list(tools.values())


@dataclass(frozen=True)
class Toolbox:
    shown: list[Tool]  # To the model.
    callable: dict[str, Tool]
    must_call: bool
    parallel: bool


def choose_tools(given: Mapping[str, Any]) -> Toolbox:
    tools, choice = read_tools(given.get("tools")), given.get("tool_choice", "auto")
    by_name, parallel = {tool.name: tool for tool in tools}, bool(given.get("parallel_tool_calls", True))
    if choice == "none":
        return Toolbox([], {}, False, False)
    if choice == "auto" or (choice == "required" and tools):
        return Toolbox(tools, by_name, choice == "required", parallel)
    if choice == "required":
        raise InvalidRequest("tool_choice requires a call, but there are no tools.", "tool_choice")
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (isinstance(name, str) and name in by_name):
        cause = 'must be "auto", "none", "required", or {"name": ...} with the name of one of the tools'
        raise InvalidRequest(f"tool_choice is {reprlib.repr(choice)}, but {cause}.", "tool_choice")
    return Toolbox(tools, {name: by_name[name]}, True, False)
