"""How a family of models marks its reasoning and its tool calls. The tokenizer and the template tell which it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Thinking(NamedTuple):
    open: str
    label: str  # Follows `open`, and is no part of the reasoning.
    close: str
    gap: str  # Follows `close`, and is no part of the answer.


_THINKING = (Thinking("<think>", "\n", "</think>", "\n\n"), Thinking("<|channel>", "thought\n", "<channel|>", ""))
CALL_TAGS = {"qwen": ("<tool_call>", "</tool_call>"), "gemma": ("<|tool_call>", "<tool_call|>")}
GEMMA_QUOTE = '<|"|>'
START, CHANNEL, CONSTRAIN, MESSAGE, END = _HARMONY = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)
# After these, it is a tool's turn or the user's. Not every checkpoint lists them among its end tokens.
_ENDS = {"harmony": ("<|call|>", "<|return|>"), "gemma": ("<|tool_response>",), "json": ("<|eom_id|>",), "qwen": ()}


@dataclass(frozen=True)
class Format:
    """Calls in "json" are Llama's: an answer that is one object. They also serve a model that has no known format."""

    calls: Literal["qwen", "gemma", "harmony", "json"]
    thinking: Thinking | None
    ids: dict[str, int]  # Of its markers. Only the token is a marker, and never the same letters spelled out.
    ends: list[int]
    template_has_tools: bool
    template_has_calls: bool
    template_has_developer: bool

    @property
    def parallel_calls(self) -> bool:
        """Whether the template takes several calls in one message."""
        return self.calls in CALL_TAGS

    @property
    def needs_descriptions(self) -> bool:
        return self.calls == "harmony"


def choose_format(template: str, reads_tools: bool, added: Mapping[str, int]) -> Format:
    def has(*markers: str) -> bool:
        return all(marker in added for marker in markers)

    calls: Literal["qwen", "gemma", "harmony", "json"] = "json"
    markers: list[str] = []
    if has(*_HARMONY) and CHANNEL in template:
        calls, markers = "harmony", list(_HARMONY)
    elif reads_tools and has(*CALL_TAGS["gemma"], GEMMA_QUOTE):
        calls, markers = "gemma", [*CALL_TAGS["gemma"], GEMMA_QUOTE]
    # GLM has the same tags around another syntax.
    elif reads_tools and has(*CALL_TAGS["qwen"]) and "<tool_call>" in template and "<arg_key>" not in template:
        calls, markers = "qwen", list(CALL_TAGS["qwen"])
    has_tools = reads_tools and (calls != "json" or "ipython" in template)
    thinking = next((each for each in _THINKING if template and has(each.open, each.close)), None)
    ids = {marker: added[marker] for marker in (*markers, *((thinking.open, thinking.close) if thinking else ()))}
    ends = [added[marker] for marker in _ENDS[calls] if marker in added]
    has_developer = any(f"{quote}developer{quote}" in template for quote in "'\"")
    return Format(calls, thinking, ids, ends, has_tools, has_tools and "tool_calls" in template, has_developer)
