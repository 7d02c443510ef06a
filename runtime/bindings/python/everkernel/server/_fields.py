"""The fields that several routes have in common, and the Engine's options for them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from everkernel.server._body import STRING_AS_LIST, Fields, Items
from everkernel.server._errors import ApiError, invalid
from everkernel.server._json import Json
from everkernel.text import Tokenizer

MAX_ANSWERS = 128

Count = Annotated[int, Field(ge=0, lt=2**31)]
TokenLimit = Annotated[int, Field(ge=1, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]

_SAME_AS_OPTIONS = (
    *("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("ignore_eos", "regex", "grammar"),
)


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class CacheOptions(Fields):
    mode: str | None = None
    ttl: str | None = None


class CacheHints(Fields):
    """Of a message's part. Every prefix is cached anyway."""

    cache_control: Json | None = None
    prompt_cache_breakpoint: Json | None = None


class Generation(Fields):
    """What every route that generates takes."""

    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[_TokenId, _Bias], Field(max_length=4096)] = Field(default_factory=dict)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[Items[str], STRING_AS_LIST] | None = None

    # Beyond OpenAI's.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    grammar: str | None = None

    # These do not change the answer.
    user: str | None = None
    safety_identifier: str | None = None
    metadata: Json | None = None
    store: bool = False
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: CacheOptions | None = None

    def sampling_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAME_AS_OPTIONS} | {
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": self.seed and self.seed % 2**64,
            "stop": self.stop,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()} or None,
        }


class Function(Fields):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class JsonSchema(Fields):
    name: str = "response"
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None


def schema_option(kind: str, described: JsonSchema | None, param: str) -> Json | None:
    given = described.schema_ if described else None
    if (kind == "json_schema") != (given is not None):
        raise invalid(param, "must have a schema if its type is json_schema, and otherwise none.")
    return {"type": "object"} if kind == "json_object" else given


def tool_options(functions: Sequence[Function], choice: str | Json, allowed: Sequence[str] | None) -> dict[str, Any]:
    """`choice` is as the Engine takes it. With `allowed`, the model is shown only those functions."""
    if allowed is not None:
        if unknown := set(allowed) - {function.name for function in functions}:
            raise invalid("tool_choice", f"allows {min(unknown)[:100]!r}, which is not among the tools.")
        names = set(allowed)
        functions = [function for function in functions if function.name in names]
    if not functions:
        if choice not in ("auto", "none"):
            raise invalid("tool_choice", "asks for a call, but there is no tool to call.")
        return {}
    described = [each.model_dump(include=set(Function.model_fields), exclude_none=True) for each in functions]
    return {"tools": [{"type": "function", "function": each} for each in described], "tool_choice": choice}


def template_variables(tokenizer: Tokenizer, given: Json | None, effort: Effort | None, param: str) -> Json | None:
    """Adds the effort of reasoning, in whichever way the model's template takes it."""
    has_switch, has_levels = map(tokenizer.template_reads, ["enable_thinking", "reasoning_effort"])
    can_reason = has_switch or has_levels or tokenizer._format.thinking or tokenizer._format.calls == "harmony"
    if effort is None or (effort == "none" and not can_reason):
        return given
    variables: Json
    if effort != "none" and has_levels:
        variables = {"reasoning_effort": effort}
    elif has_switch and effort in ("none", "medium"):
        variables = {"enable_thinking": effort != "none"}
    else:
        reason = "It can be 'none' or 'medium'." if has_switch else "Its chat template has no such setting."
        raise ApiError(
            400, "unsupported_value", f"This model does not support {effort!r} for `{param}`. {reason}", param
        )
    if any((given or {}).get(name, value) != value for name, value in variables.items()):
        raise invalid(param, "contradicts `chat_template_kwargs`.")
    return (given or {}) | variables
