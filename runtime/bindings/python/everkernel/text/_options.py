"""What a caller asks for. docs/text.md explains each option."""

import operator
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict

from everkernel.text._errors import InvalidRequest

Message: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Raw:
    """Text to continue as it is. The spelling of a special token in it becomes that token."""

    text: str


Prompt: TypeAlias = str | Sequence[Message] | Raw | Sequence[int]


class Options(TypedDict, total=False):
    """None counts as not given."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    speculate: int | None
    priority: int | None
    scope: str | None
    stop: str | Sequence[str] | None
    n: int | None
    log_probability: bool | None
    top_count: int | None
    score_prompt: bool | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    schema: Mapping[str, Any] | None
    regex: str | None
    grammar: str | None
    variables: Mapping[str, Any] | None
    parse: bool | None


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise TypeError(f"There is no option `{unknown[0]}`, only {', '.join(Options.__annotations__)}.")
    return {name: value for name, value in options.items() if value is not None}


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    if hasattr(value, "__index__") and not isinstance(value, bool) and least <= value <= (most or value):
        return operator.index(value)
    allowed = f"{least} or more" if most is None else f"from {least} to {most}"
    raise InvalidRequest(f"{name} is {reprlib.repr(value)}, but must be a whole number, {allowed}.", name)
