"""Puts together the grammar of a whole answer, with its reasoning and its calls, for llguidance."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from everkernel._sandbox import MEMORY_BYTES, SECONDS
from everkernel._sandbox.pool import Sandbox
from everkernel.text._encoder import checked_json
from everkernel.text._errors import InvalidRequest
from everkernel.text._formats import CALL_TAGS, CHANNEL, CONSTRAIN, END, MESSAGE, START, Format
from everkernel.text._tools import Tool, Toolbox

# Whether the prompt leaves it to the model to reason, has opened the reasoning, or has closed it.
Reasoning: TypeAlias = Literal["optional", "open", "closed"]

CONSTRAINTS = ("schema", "regex", "grammar")
_MAX_BYTES = 256 << 10
# Free whitespace would let a model write it for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,24}"}
_LIMITS = LLParserLimits(verbose_errors=False)
_ANY_TEXT = "/(?s:.*)/"
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_FAILURES = {
    "refused": "cannot be used: {}",
    "time": f"took longer to compile than its limit of {SECONDS} s. Make it simpler.",
    "ended": f"is nested too deeply, or takes more than {MEMORY_BYTES >> 20} MiB to compile. Make it simpler.",
}


def _within(value: object) -> Iterator[Any]:
    yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _within(part)


def _is_rounded(value: object) -> bool:
    """llguidance reads each number of a schema as a double."""
    return isinstance(value, int) and abs(value) > 2**53


def _make_exact(schema: dict[str, Any], field: str) -> None:
    """Narrows or refuses what llguidance would enforce only nearly."""
    least, required = schema.get("minProperties"), schema.get("required")
    # It counts a key that an answer repeats twice, and a parser once.
    if isinstance(least, int) and least > max(1, len(required) if isinstance(required, list) else 0):
        raise InvalidRequest(f"`{field}` cannot be used: minProperties exceeds 1 and the required keys.", field)
    if any(map(_is_rounded, _within([schema.get("const"), schema.get("enum")]))):
        raise InvalidRequest(f"`{field}` cannot be used: a const or an enum has an integer beyond 2**53.", field)
    for name, inwards in _BOUNDS.items():
        bound: Any = schema.get(name)
        if isinstance(bound, int | float) and bound * inwards >= 2**63:
            raise InvalidRequest(f"`{field}` cannot be used: {name} allows only numbers beyond 2**63.", field)
        if _is_rounded(bound):
            schema[name] = int(math.nextafter(max(-(2**63), min(bound, 2**63)), inwards * math.inf))


def _json_grammar(given: object, field: str) -> dict[str, Any]:
    schema = checked_json(given, field, _MAX_BYTES)
    if not isinstance(schema, dict):
        raise InvalidRequest(f"`{field}` takes a JSON Schema as a mapping, not {type(given).__name__}.", field)
    for part in _within(schema):
        if isinstance(part, dict):
            _make_exact(part, field)
    # Options of the caller's own could make llguidance pass over keywords.
    return {"json_schema": schema | {"x-guidance": _JSON_OPTIONS}}


def _answer_grammar(field: str, given: object) -> dict[str, Any]:
    if field == "schema":
        return _json_grammar(given, field)
    if not isinstance(text := checked_json(given, field, _MAX_BYTES), str):
        raise InvalidRequest(f"`{field}` takes a string, not {type(given).__name__}.", field)
    return {"lark_grammar": text if field == "grammar" else f"start: /{regex_to_lark(text, '')}/"}


def _call_rule(form: Format, tool: Tool, arguments: str) -> str:
    def text(*parts: str) -> str:
        return " ".join(f"<[{form.ids[part]}]>" if part in form.ids else json.dumps(part) for part in parts)

    if form.calls == "harmony":
        return f"{text(CHANNEL, f'commentary to=functions.{tool.name} ', CONSTRAIN, 'json', MESSAGE)} {arguments}"
    if form.calls == "json":
        return " ".join([text(f'{{"name": "{tool.name}", "parameters": '), arguments, text("}")])
    opening, closing = CALL_TAGS[form.calls]
    if form.calls == "gemma":
        return " ".join([text(opening, f"call:{tool.name}"), arguments, text(closing)])
    return " ".join([text(opening, f'\n{{"name": "{tool.name}", "arguments": '), arguments, text("}\n", closing)])


def _whole_rule(form: Format, reasoning: Reasoning, tools: Toolbox, has_answer: bool) -> str:
    """In terms of the rule `call` and the grammar `answer`."""
    token = {marker: f"<[{at}]>" for marker, at in form.ids.items()}
    between = '"\\n" ' if form.calls == "qwen" else ""
    calls = f"call ({between}call)*" if tools.parallel and form.parallel_calls else "call"
    if has_answer:
        answer = "@answer"
    elif form.calls == "json":
        answer = r"/(?s:\s*[^{`\s].*|\s*```[^j].*|\s*`[^`].*)/"  # Nothing that could be taken for a call.
    else:
        answer = _ANY_TEXT if form.calls == "harmony" else f"{_ANY_TEXT} ({calls})?"
    if form.calls == "harmony":
        answer = f'{token[CHANNEL]} "final" {token[MESSAGE]} {answer}'
    body = calls if tools.must_call else f"{answer} | {calls}" if tools.callable else answer

    if form.calls == "harmony":
        analysis = f'{token[CHANNEL]} "analysis" {token[MESSAGE]} {_ANY_TEXT} {token[END]} {token[START]} "assistant"'
        return f"({analysis})? ({body})"
    if form.thinking is None or reasoning == "closed":
        return body
    rest = f"{_ANY_TEXT} {token[form.thinking.close]} {json.dumps(form.thinking.gap) if form.thinking.gap else ''}"
    return f"{rest} ({body})" if reasoning == "open" else f"({token[form.thinking.open]} {rest})? ({body})"


class Grammar:
    """Compiled, and checked within the sandbox's limits first. Without `form`, it holds from the first token."""

    def __init__(
        self,
        given: Mapping[str, Any],
        tools: Toolbox,
        form: Format | None,
        reasoning: Reasoning,
        vocabulary: LLTokenizer,
        sandbox: Sandbox,
    ) -> None:
        self.field = next((field for field in CONSTRAINTS if field in given), "tools")
        self.end_token = vocabulary.eos_token
        parts: dict[str, dict[str, Any]] = {}
        if self.field != "tools":
            parts["answer"] = _answer_grammar(self.field, given[self.field])
        calls = []
        for at, tool in enumerate(tools.callable.values()):
            assert form is not None
            is_held = tools.must_call or tool.is_strict
            parts[f"tool{at}"] = _json_grammar(tool.parameters if is_held else {"type": "object"}, "tools")
            calls.append(_call_rule(form, tool, f"@tool{at}"))
        start = "@answer" if form is None else _whole_rule(form, reasoning, tools, "answer" in parts)
        rules = f"start: {start}\n" + (f"call: {' | '.join(calls)}\n" if calls else "")
        whole = json.dumps(
            {"grammars": [{"lark_grammar": rules}, *(part | {"name": at} for at, part in parts.items())]}
        )

        outcome, cause = sandbox.ask("grammar", whole)
        if outcome != "valid":
            # With both, the tools are to blame if the rest compiles alone.
            if (
                calls
                and "answer" in parts
                and sandbox.ask("grammar", json.dumps({"grammars": [parts["answer"]]}))[0] == "valid"
            ):
                self.field = "tools"
            raise InvalidRequest(f"`{self.field}` {_FAILURES[outcome].format(cause)}", self.field)
        self._matcher = LLMatcher(vocabulary, whole, log_level=0, limits=_LIMITS)
        # A grammar that no text matches shows only in its first mask.
        first = self.matcher()
        first.compute_bitmask()
        self.require_no_error(first)

    def matcher(self) -> LLMatcher:
        return self._matcher.deep_copy()

    def require_no_error(self, matcher: LLMatcher) -> None:
        if matcher.is_error():
            cause = matcher.get_error().removesuffix("<non-verbose/>").strip()[:1000]
            cause = "no text that this model can write matches it." if cause == "NoExtensionBias" else cause
            raise InvalidRequest(f"`{self.field}` {_FAILURES['refused'].format(cause)}", self.field)


def needs_grammar(given: Mapping[str, Any], tools: Toolbox) -> bool:
    named = [field for field in CONSTRAINTS if field in given]
    if len(named) > 1:
        raise InvalidRequest(f"An answer can be held to {named[0]} or to {named[1]}, but not to both.", named[1])
    is_needed = bool(named) or tools.must_call or any(tool.is_strict for tool in tools.callable.values())
    if named and given.get("stop"):
        raise InvalidRequest(f"A stop string could cut an answer that is held to a {named[0]}. Give only one.", "stop")
    if is_needed and given.get("ignore_eos"):
        raise InvalidRequest("ignore_eos cannot be used where a grammar decides when the answer ends.", "ignore_eos")
    return is_needed
