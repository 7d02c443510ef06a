"""What a Stream gives."""

import json
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Finish: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]
Limit: TypeAlias = Literal["max_tokens", "cache", "context"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, content: object) -> dict[str, Any]:
        """The message that answers this call. What is no string becomes JSON."""
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": text}


@dataclass(frozen=True)
class Score:
    """A token and its log-probability. Its `bytes` may be part of a character, which `text` then cannot show."""

    id: int
    text: str
    bytes: bytes
    log_probability: float
    top: "tuple[Score, ...]" = ()


@dataclass(frozen=True)
class Delta:
    """What some tokens add to the answer `index`. Its last Delta, and no other, has a `finish`."""

    index: int
    reasoning: str = ""
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    ids: tuple[int, ...] = ()
    scores: tuple[Score, ...] = ()
    finish: Finish | None = None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    reasoning_tokens: int
    queue_seconds: float | None
    first_token_seconds: float | None


@dataclass(frozen=True)
class Answer:
    reasoning: str
    text: str
    tool_calls: tuple[ToolCall, ...]
    ids: tuple[int, ...]
    scores: tuple[Score, ...]
    finish: Finish | None
    cut_by: Limit | None
    seed: int
    usage: Usage

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, for the next prompt."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message
