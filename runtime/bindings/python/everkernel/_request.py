"""Request: one sequence in a Decoder. docs/decoding.md explains the options and the methods."""

import functools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Unpack

from everkernel import _native
from everkernel._buffer import CUDA, Array, Buffer
from everkernel._errors import InvalidArgument
from everkernel._uses import Uses, require_reachable

if TYPE_CHECKING:
    from everkernel._decoder import Decoder

Finish: TypeAlias = Literal["stop", "length", "cancelled", "failed"]


def _as_ids(ids: Any) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InvalidArgument(f"The Decoder takes token ids, not {type(ids).__name__}. A tokenizer makes them.")
    return list(ids)


def _as_mask(allowed: ArrayLike | None) -> bytes:
    words = np.asarray([] if allowed is None else allowed)
    if words.size > 0 and words.dtype.kind not in "iu":
        raise InvalidArgument(f"A mask holds 32-bit words with a bit for each token, not {words.dtype}.")
    return words.astype(np.uint32, copy=False).tobytes()


class Input:
    """Token ids and embedding rows, in any order. The call that takes it copies the rows."""

    def __init__(self) -> None:
        self._parts: list[list[int] | Buffer] = []

    def add_ids(self, ids: Iterable[int]) -> "Input":
        self._parts.append(_as_ids(ids))
        return self

    def add_embeddings(self, rows: Array) -> "Input":
        """Whole rows of float32, on the host or on the GPU."""
        self._parts.append(Uses().take("rows", rows, False, "float32", 4))
        return self


Prompt: TypeAlias = Iterable[int] | Input


Token: TypeAlias = _native.Token


class RequestOptions(TypedDict, total=False):
    """`allowed` is a bitmask on the host: bit t % 32 of word t // 32 allows token t."""

    max_tokens: int | None
    temperature: float | None
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    stop_ids: Sequence[int]
    ignore_eos: bool
    logit_bias: Mapping[int, float]
    allowed: ArrayLike | None
    log_probability: bool
    top_count: int
    keep_logits: bool
    keep_hidden: bool
    score_prompt: bool
    lock_step: Literal["off", "tokens", "logits"]
    tag: int
    speculate: int
    priority: int
    scope: str
    on_token: "Callable[[Request, Token], None] | None"
    on_finish: "Callable[[Request, Finish], None] | None"


@dataclass(frozen=True)
class TurnStatistics:
    """The times are from the call that began the turn, and None until then."""

    prompt_tokens: int
    cached_tokens: int
    queue_seconds: float | None
    first_token_seconds: float | None


class Turn:
    """The tokens of one `generate`, `extend` or `fork`. Each is read once, even if Ctrl-C ends a wait for it."""

    def __init__(self, request: "Request") -> None:
        self._request = request
        self._handle = request._handle.turn()

    def __iter__(self) -> Iterator[Token]:
        # A Python function in between could be interrupted while it holds a token.
        return iter(functools.partial(self._handle.next, self._request), None)

    def __aiter__(self) -> AsyncIterator[Token]:
        return self

    async def __anext__(self) -> Token:
        await self.wait_ready_async()
        if (token := self.next()) is None:
            raise StopAsyncIteration
        return token

    def ready(self) -> bool:
        """Whether `next` would not wait: a token is unread, the turn has finished, or it waits for an answer."""
        return self._handle.ready()

    def wait_ready(self) -> None:
        """Steps until it is ready, and takes nothing."""
        self._handle.wait_ready()

    async def wait_ready_async(self) -> None:
        """The same for asyncio. It starts the Decoder's thread if it has to wait. Cancelling it loses nothing."""
        if self.ready():
            return
        from everkernel._watcher import until_ready  # Importing asyncio would slow the start of every program.

        self._request._decoder.start_thread()
        await until_ready(self._handle)

    def statistics(self) -> TurnStatistics:
        return TurnStatistics(**self._handle.statistics())

    def prompt_scores(self) -> list[Token]:
        """With `score_prompt`: each position of the input but the sequence's first, with its log-probability."""
        return self._handle.prompt_scores()

    def next(self) -> Token | None:
        """The oldest unread token, after as many steps as it takes; None once the turn has finished."""
        return self._handle.next(self._request)

    def poll(self) -> Token | None:
        """The oldest unread token, if there is one. It neither blocks nor steps."""
        return self._handle.poll()

    def finish(self) -> Finish | None:
        """Why it finished, or None while it runs. Tokens may still be unread."""
        return cast(Finish | None, self._handle.finish())


class Request:
    """`Decoder.generate` makes one, and iterating over it reads the tokens of its latest turn.

    When it goes, it is cancelled. Its callbacks keep it until their turn has finished.
    """

    _handle: _native.Request

    def __init__(self, decoder: "Decoder") -> None:
        self._decoder = decoder
        self._kept: dict[int, object] = {}  # What its callbacks have raised.

    def _start(self, start: Callable[[list[Any], Any, Any], Any], prompt: Prompt, options: RequestOptions) -> Any:
        parts: list[object] = []
        for part in prompt._parts if isinstance(prompt, Input) else [_as_ids(prompt)]:
            if isinstance(part, list):
                parts.append(part)
                continue
            if on_gpu := part._device[0] == CUDA:
                require_reachable("An embedding", part, self._decoder.model.runtime._place)
            parts.append((part.address, part.size, on_gpu))
        given: dict[str, object] = {**options, "allowed": _as_mask(options.get("allowed"))}
        callbacks = {name: given.pop(name, None) for name in ("on_token", "on_finish")}
        for name, callback in callbacks.items():
            if callback is not None and not callable(callback):
                raise InvalidArgument(f"`{name}` takes a function, not {type(callback).__name__}.")
        return start(parts, given, (self, *callbacks.values()))

    def turn(self) -> Turn:
        """The latest turn, to read it even after the next has begun."""
        return Turn(self)

    def __iter__(self) -> Iterator[Token]:
        return iter(self.turn())

    def __aiter__(self) -> AsyncIterator[Token]:
        return self.turn()

    def statistics(self) -> TurnStatistics:
        return self.turn().statistics()

    def prompt_scores(self) -> list[Token]:
        return self.turn().prompt_scores()

    def next(self) -> Token | None:
        """The oldest unread token, after as many steps as it takes; None once the turn has finished."""
        return self._handle.next()

    def poll(self) -> Token | None:
        """The oldest unread token, if there is one. It neither blocks nor steps."""
        return self._handle.poll()

    def finish(self) -> Finish | None:
        """Why it finished, or None while it runs. Tokens may still be unread."""
        return cast(Finish | None, self._handle.finish())

    def error(self) -> str:
        """The cause if it failed; else empty."""
        return self._handle.error()

    def seed(self) -> int:
        """The seed that was given, or the new one that it got."""
        return self._handle.seed()

    def tokens(self) -> list[int]:
        """The whole sequence: all input and all generated tokens, read or not. An embedding row is -1."""
        return self._handle.tokens()

    def length(self) -> int:
        return self._handle.length()

    def cancel(self) -> None:
        self._handle.cancel()

    def wait(self) -> bool:
        """Steps until the request waits for an answer (True) or has finished (False)."""
        return self._handle.wait()

    def waiting(self) -> bool:
        return self._handle.waiting()

    def logits(self) -> NDArray[np.float32]:
        """A copy of those that `lock_step="logits"` waits with; empty at any other time."""
        return np.frombuffer(self._handle.logits(), np.float32)

    def resume(self, *, token: int | None = None, allowed: ArrayLike | None = None) -> None:
        """Answers for the next token: with the token itself, with a mask, or by leaving it to the options."""
        self._handle.resume(token, _as_mask(allowed))

    def propose(self, draft: Iterable[int]) -> None:
        """Guesses the tokens that follow `tokens()`. A step delivers the right ones at once, and no token changes."""
        self._handle.propose(_as_ids(draft))

    def extend(self, more: Prompt, **options: Unpack[RequestOptions]) -> None:
        """Cancels the turn, appends `more`, and begins the next. No option carries over."""
        self._start(self._handle.extend, more, options)

    def rewind(self, length: int) -> None:
        """Cancels it, and keeps only the first `length` positions. `extend` continues."""
        self._handle.rewind(length)

    def fork(self, more: Prompt = (), **options: Unpack[RequestOptions]) -> "Request":
        """Like `extend`, but on a new copy of the sequence that shares its pages."""
        copy = Request(self._decoder)
        copy._handle = copy._start(self._handle.fork, more, options)
        return copy
