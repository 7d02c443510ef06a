"""What a route that generates must provide, and the parts that their answers share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from everkernel.server._errors import ApiError
from everkernel.server._fields import Generation
from everkernel.server._json import Json, json_event
from everkernel.text import Delta, Engine, Score, Stream

# JSON has no infinity, and this is what OpenAI puts in its place.
_IMPOSSIBLE = -9999.0


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def log_probability(score: Score) -> float:
    return max(score.log_probability, _IMPOSSIBLE)


def token_text(data: bytes) -> str:
    """A token that is only part of a character is spelled out, so that no two tokens look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def scored_tokens(scores: Sequence[Score]) -> list[Json]:
    def entry(score: Score) -> Json:
        return {"token": token_text(score.bytes), "logprob": log_probability(score), "bytes": list(score.bytes)}

    return [{**entry(score), "top_logprobs": [entry(other) for other in score.top]} for score in scores]


@dataclass
class TokenCounts:
    prompt: int = 0
    cached: int = 0
    generated: int = 0
    reasoning: int = 0


def count_tokens(streams: Sequence[Stream]) -> TokenCounts:
    """A prompt counts once, however many answers it has."""
    counts = TokenCounts()
    for stream in streams:
        usages = [answer.usage for answer in stream.answers]
        counts.prompt += usages[0].prompt_tokens
        counts.cached += usages[0].cached_tokens
        counts.generated += sum(usage.tokens for usage in usages)
        counts.reasoning += sum(usage.reasoning_tokens for usage in usages)
    return counts


class Reply(ABC):
    """Turns one request into prompts and options, and the Engine's answers into a whole response or into events."""

    body_type: ClassVar[type[Generation]]

    prompts: Sequence[Any]
    options: dict[str, Any]
    fields: Mapping[str, str]  # The request's names for the Engine's options, where they differ.
    echo = False  # Whether each answer repeats its prompt.

    @abstractmethod
    def __init__(self, body: Any, engine: Engine) -> None: ...

    @abstractmethod
    def whole(self, streams: Sequence[Stream]) -> Json:
        """The response, once all answers have finished. There is a Stream for each prompt."""

    @abstractmethod
    def first_events(self) -> Iterator[bytes]: ...

    @abstractmethod
    def events(self, prompt: int, stream: Stream, delta: Delta) -> Iterator[bytes]: ...

    @abstractmethod
    def last_events(self, streams: Sequence[Stream]) -> Iterator[bytes]: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> Iterator[bytes]: ...


class ChoicesReply(Reply):
    """The envelope of chat completions and of completions: a list of choices, and the usage."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Generation) -> None:
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": body.model}
        self._streams_usage = body.stream_options.include_usage

    def _whole(self, choices: list[Json], streams: Sequence[Stream]) -> Json:
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": _usage(streams)}

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> bytes:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return json_event({**chunk, "usage": usage} if self._streams_usage else chunk)

    def last_events(self, streams: Sequence[Stream]) -> Iterator[bytes]:
        if self._streams_usage:
            yield self._chunk([], _usage(streams))

    def error_events(self, error: ApiError) -> Iterator[bytes]:
        yield json_event({"error": error.json()})


def _usage(streams: Sequence[Stream]) -> Json:
    counts = count_tokens(streams)
    return {
        "prompt_tokens": counts.prompt,
        "completion_tokens": counts.generated,
        "total_tokens": counts.prompt + counts.generated,
        "prompt_tokens_details": {"cached_tokens": counts.cached},
        "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
    }
