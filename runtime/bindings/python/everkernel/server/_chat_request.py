"""The body of POST /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from everkernel.server._body import STRING_AS_LIST, Fields, Items, string_as
from everkernel.server._errors import invalid
from everkernel.server._fields import (
    MAX_ANSWERS,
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
from everkernel.text import Tokenizer


class _Part(CacheHints):
    type: Literal["text"]
    text: str


class _CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = None  # OpenAI's client adds it, and programs send its messages back as they are.


class _Call(Fields):
    type: Literal["function"] = "function"
    id: str
    function: _CalledFunction
    index: int | None = None  # Likewise.

    def for_engine(self) -> Json:
        return {"type": "function", "id": self.id, "function": self.function.model_dump(include={"name", "arguments"})}


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[Annotated[_Part, string_as("text", type="text")]], STRING_AS_LIST] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    annotations: list[Any] | None = None
    parsed: Any = None

    def for_engine(self) -> Json:
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.for_engine() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        parts = [{"type": "text", "text": part.text} for part in self.content or ()]
        content = parts or self.refusal or ""
        return {"role": self.role, "content": content, **{name: value for name, value in optional.items() if value}}


class _Tool(Fields):
    type: Literal["function"]
    function: Function


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Items[_Tool]


class _ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: _AllowedTools | None = None


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatRequest(Generation):
    messages: Annotated[Items[_Message], Field(min_length=1)]
    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, string_as("type")] = _ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json | None = None

    modalities: Items[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    prediction: Json | None = None  # A hint for speed alone.

    def prompt(self) -> list[Json]:
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise invalid(f"messages[{index}].content", "is required.")
        return [message.for_engine() for message in self.messages]

    def options(self, tokenizer: Tokenizer) -> dict[str, Any]:
        if self.top_logprobs > 0 and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs` to be true.")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise invalid("max_tokens", "contradicts `max_completion_tokens`. Give one of them.")
        return {
            **self.sampling_options(),
            **self._tool_options(),
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "n": self.n,
            "log_probability": self.logprobs,
            "top_count": self.top_logprobs,
            "parallel_tool_calls": self.parallel_tool_calls,
            "schema": schema_option(self.response_format.type, self.response_format.json_schema, "response_format"),
            "variables": template_variables(
                tokenizer, self.chat_template_kwargs, self.reasoning_effort, "reasoning_effort"
            ),
        }

    def _tool_options(self) -> dict[str, Any]:
        functions = [tool.function for tool in self.tools]
        match self.tool_choice:
            case _ToolChoice(type="auto" | "none" | "required" as mode, function=None, allowed_tools=None):
                return tool_options(functions, mode, None)
            case _ToolChoice(type="function", function=Function(name=name), allowed_tools=None):
                return tool_options(functions, {"name": name}, None)
            case _ToolChoice(type="allowed_tools", function=None, allowed_tools=_AllowedTools() as allowed):
                return tool_options(functions, allowed.mode, [tool.function.name for tool in allowed.tools])
        raise invalid("tool_choice", "must have the field that its `type` names, and no other.")
