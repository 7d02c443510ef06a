"""The body of POST /v1/responses. Nothing is stored, so each request brings its whole conversation."""

from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from everkernel.server._body import STRING_AS_LIST, Fields, Items, string_as
from everkernel.server._errors import invalid
from everkernel.server._fields import (
    CacheHints,
    Effort,
    Function,
    Generation,
    JsonSchema,
    TokenLimit,
    TopCount,
    schema_option,
    template_variables,
    tool_options,
)
from everkernel.server._json import Json
from everkernel.text import Engine


class _Part(CacheHints):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    # These come with an earlier response's output.
    annotations: list[Any] | None = None
    logprobs: list[Any] | None = None
    parsed: Any = None


_Content = Annotated[Items[Annotated[_Part, string_as("text", type="input_text")]], STRING_AS_LIST]


def _parts(content: list[_Part]) -> list[Json] | str:
    return [{"type": "text", "text": part.text} for part in content] or ""


class _Item(Fields):
    id: str | None = None
    status: str | None = None


class _Message(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    phase: str | None = None


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: _Content = Field(default_factory=list)
    summary: _Content = Field(default_factory=list)


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class _CallOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    name: str | None = None  # The call has it too.
    output: _Content


_InputItem = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_CallOutput, Tag("function_call_output")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else "message",
        custom_error_type="item_type",
        custom_error_message="Its `type` should be message, reasoning, function_call or function_call_output",
    ),
    string_as("content", role="user"),
]


def _is_assistants(item: _Item) -> bool:
    return isinstance(item, _Reasoning | _Call) or (isinstance(item, _Message) and item.role == "assistant")


def _assistant_message(items: list[_Item]) -> Json:
    """One turn of the model was given out as several items."""

    def joined(kind: type[_Message | _Reasoning]) -> str:
        texts = ("".join(part.text for part in item.content) for item in items if isinstance(item, kind))
        return "\n\n".join(filter(None, texts))

    calls = [
        {"type": "function", "id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
        for item in items
        if isinstance(item, _Call)
    ]
    optional = {"reasoning_content": joined(_Reasoning), "tool_calls": calls}
    return {
        "role": "assistant",
        "content": joined(_Message),
        **{key: value for key, value in optional.items() if value},
    }


class _FunctionType(Fields):
    type: Literal["function"]


# The last base's fields are checked first, so that another kind of tool is refused for its type.
class _Tool(Function, _FunctionType):
    pass


class _ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "none", "required"] | None = None
    tools: Items[_Tool] | None = None


class _Format(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class _TextOptions(Fields):
    format: _Format = _Format.model_validate({"type": "text"})
    verbosity: Literal["medium"] = "medium"


class _ReasoningOptions(Fields):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None


class ResponseRequest(Generation):
    input: Annotated[Items[_InputItem], Field(min_length=1), STRING_AS_LIST]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(default_factory=list)
    top_logprobs: TopCount = 0
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, string_as("type")] = _ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    chat_template_kwargs: Json | None = None

    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    client_metadata: Json | None = None

    def prompt(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for is_assistants, items in groupby(self.input, _is_assistants):
            if is_assistants:
                messages.append(_assistant_message(list(items)))
                continue
            for item in items:
                if isinstance(item, _CallOutput):
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)})
                elif isinstance(item, _Message):
                    messages.append({"role": item.role, "content": _parts(item.content)})
        return messages

    def options(self, engine: Engine) -> dict[str, Any]:
        return {
            **self.sampling_options(),
            **self._tool_options(),
            "max_tokens": self.max_output_tokens,
            "log_probability": self.top_logprobs > 0 or "message.output_text.logprobs" in self.include,
            "top_count": self.top_logprobs,
            "parallel_tool_calls": self.parallel_tool_calls,
            "schema": schema_option(self.text.format.type, self.text.format, "text.format"),
            "variables": template_variables(
                engine.tokenizer, self.chat_template_kwargs, self.reasoning.effort, "reasoning.effort"
            ),
        }

    def _tool_options(self) -> dict[str, Any]:
        match self.tool_choice:
            case _ToolChoice(type="auto" | "none" | "required" as kind, name=None, mode=None, tools=None):
                return tool_options(self.tools, kind, None)
            case _ToolChoice(type="function", name=str(name), mode=None, tools=None):
                return tool_options(self.tools, {"name": name}, None)
            case _ToolChoice(type="allowed_tools", name=None, mode=mode, tools=list(allowed)):
                return tool_options(self.tools, mode or "auto", [tool.name for tool in allowed])
        raise invalid("tool_choice", "must have `name` for a function, `tools` for allowed_tools, and nothing else.")

    def echo(self, engine: Engine) -> Json:
        """The settings that a response repeats."""
        choice = self.tool_choice.model_dump(exclude_none=True)
        if self.tool_choice.tools is not None:
            choice.setdefault("mode", "auto")
        form = self.text.format
        described = (
            form.model_dump(by_alias=True) | {"strict": True} if form.schema_ is not None else {"type": form.type}
        )
        neutral = {"temperature": 0, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
        # The checkpoint's temperature is in effect as soon as a request asks for any kind of sampling.
        defaults = engine._config.sampling(self.sampling_options())
        sampling = {name: defaults.get(name, value) for name, value in neutral.items()}
        same = {"model", "instructions", "max_output_tokens", "top_logprobs", "tools", "parallel_tool_calls"}
        same |= {"reasoning", "background", "truncation", "safety_identifier", "prompt_cache_key"}
        return {
            **self.model_dump(include=same),
            **sampling,
            **self.model_dump(include=set(neutral), exclude_none=True),
            "tool_choice": choice if len(choice) > 1 else choice["type"],
            "text": {"format": described, "verbosity": self.text.verbosity},
            "metadata": self.metadata or {},
            "previous_response_id": None,
            "max_tool_calls": None,
            "store": False,
            "service_tier": "default",
        }
