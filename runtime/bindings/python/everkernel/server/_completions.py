"""POST /v1/completions: text or token ids, continued as they are."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from everkernel.server._body import Items
from everkernel.server._errors import ApiError, invalid
from everkernel.server._fields import MAX_ANSWERS, Count, Generation, TopCount
from everkernel.server._json import Json
from everkernel.server._reply import ChoicesReply, log_probability, token_text
from everkernel.text import Answer, Delta, Engine, Raw, Score, Stream


def _kind(prompt: object) -> str:
    if not isinstance(prompt, list):
        return "text"
    return "batch" if not prompt or isinstance(prompt[0], str | list) else "ids"


_Text = Annotated[str, Tag("text")]
_Ids = Annotated[Items[Count], Tag("ids")]
_Prompt = Annotated[_Text | _Ids, Discriminator(lambda prompt: "ids" if isinstance(prompt, list) else "text")]
_Batch = Annotated[Items[_Prompt], Field(min_length=1, max_length=MAX_ANSWERS), Tag("batch")]


class CompletionRequest(Generation):
    prompt: Annotated[_Text | _Ids | _Batch, Discriminator(_kind)]
    max_tokens: Count = 16
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    logprobs: TopCount | None = None
    echo: bool = False

    best_of: int | None = None
    suffix: Literal[""] = ""


class _Offsets:
    """Counts the characters before each token, of which several may share one."""

    def __init__(self, start: int) -> None:
        self.position = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, token: bytes) -> int:
        before = self.position
        self.position += len(self._decoder.decode(token))
        return before


def _likeliest(score: Score) -> dict[str, float]:
    # Should two tokens have the same bytes, the likelier one stands.
    ranked = sorted([*score.top, score], key=log_probability, reverse=True)
    likeliest: dict[str, float] = {}
    for each in ranked:
        likeliest.setdefault(token_text(each.bytes), log_probability(each))
    return likeliest


def _columns(rows: Sequence[tuple[bytes, Score | None, int]]) -> Json:
    return {
        "tokens": [token_text(token) for token, _, _ in rows],
        "token_logprobs": [score and log_probability(score) for _, score, _ in rows],
        "top_logprobs": [score and _likeliest(score) for _, score, _ in rows],
        "text_offset": [offset for _, _, offset in rows],
    }


class CompletionReply(ChoicesReply):
    body_type = CompletionRequest
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, engine: Engine) -> None:
        super().__init__(body)
        if body.best_of not in (None, body.n):
            raise ApiError(400, "unsupported_value", "This server supports `best_of` only if it equals `n`.", "best_of")
        self._given: list[Any] = list(body.prompt) if _kind(body.prompt) == "batch" else [body.prompt]
        if len(self._given) * body.n > MAX_ANSWERS:
            raise invalid("n", f"times the number of prompts must be at most {MAX_ANSWERS}.")
        self._body, self._tokenizer = body, engine.tokenizer
        self._scored = body.logprobs is not None
        self._offsets: dict[int, _Offsets] = {}  # Of each choice that has begun.
        self._openings: dict[int, tuple[str, Json]] = {}  # Of each prompt, for all of its choices.
        self.echo = body.echo
        self.prompts = [Raw(prompt) if isinstance(prompt, str) else prompt for prompt in self._given]
        self.fields = {"top_count": "logprobs", "score_prompt": "echo"}
        self.options = {
            **body.sampling_options(),
            "max_tokens": body.max_tokens,
            "n": body.n,
            "log_probability": self._scored,
            "top_count": body.logprobs,
            "score_prompt": body.echo and self._scored,
        }

    def _prompt_text(self, prompt: int) -> str:
        given = self._given[prompt]
        return given if isinstance(given, str) else self._tokenizer.decode(given)

    def _prompt_rows(self, stream: Stream, text: str) -> list[tuple[bytes, Score | None, int]]:
        scores = stream.prompt_scores()
        tokens = [self._tokenizer.token_bytes(stream.prompt_ids[0]), *(score.bytes for score in scores)]
        counter = _Offsets(0)
        offsets = [counter.advance(token) for token in tokens]
        # The tokenizer may have put a token or a space before the text.
        added = counter.position - len(text)
        return list(zip(tokens, [None, *scores], [max(offset - added, 0) for offset in offsets], strict=True))

    def _opening(self, prompt: int, stream: Stream) -> tuple[str, Json]:
        """The prompt's text, and its scores if they are echoed."""
        if prompt not in self._openings:
            text = self._prompt_text(prompt) if self.echo or self._scored else ""
            rows = self._prompt_rows(stream, text) if self.echo and self._scored else []
            self._openings[prompt] = text, _columns(rows)
        return self._openings[prompt]

    def _choice(self, prompt: int, stream: Stream, answer: int, source: Answer | Delta) -> Json:
        """A whole choice, or its next part."""
        index, text = prompt * self._body.n + answer, source.text
        echoed = _columns([])
        if index not in self._offsets:
            before, echoed = self._opening(prompt, stream)
            self._offsets[index] = _Offsets(len(before))
            if self.echo:
                text = before + text
        own = _columns([(score.bytes, score, self._offsets[index].advance(score.bytes)) for score in source.scores])
        scores = {name: echoed[name] + own[name] for name in own} if self._scored else None
        return {"index": index, "text": text, "logprobs": scores, "finish_reason": source.finish}

    def whole(self, streams: Sequence[Stream]) -> Json:
        choices = [
            self._choice(prompt, stream, index, answer)
            for prompt, stream in enumerate(streams)
            for index, answer in enumerate(stream.answers)
        ]
        return self._whole(choices, streams)

    def first_events(self) -> Iterator[bytes]:
        return iter(())

    def events(self, prompt: int, stream: Stream, delta: Delta) -> Iterator[bytes]:
        choice = self._choice(prompt, stream, delta.index, delta)
        if choice["text"] or delta.scores or delta.finish is not None:
            yield self._chunk([choice])
