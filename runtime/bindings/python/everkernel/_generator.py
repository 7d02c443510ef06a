"""Generates one answer after another on one sequence, which keeps what their prompts have in common."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from everkernel._decoder import Decoder
from everkernel._errors import UserError
from everkernel._request import Request
from everkernel._settings import Settings
from everkernel._template import Message
from everkernel._text import until_stop, whole_characters
from everkernel._tokenizer import Tokenizer


@dataclass
class Answer:
    prompt_tokens: int
    reused_tokens: int = 0
    text: str = ""
    tokens: int = 0
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    cut_short: bool = False
    interrupted: bool = False


class Generator:
    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, settings: Settings) -> None:
        self._decoder = decoder
        self._max_length = decoder.max_length()
        self._tokenizer = tokenizer
        self._settings = settings
        self._request: Request | None = None
        # Some chat models name the token that ends a turn only in their tokenizer's files.
        if tokenizer.eos_id is not None and tokenizer.eos_id < decoder.model.info.vocabulary:
            settings.options["stop_ids"] = [tokenizer.eos_id]
        self._stop_ids = {*decoder.model.info.eos_ids, *settings.options.get("stop_ids", ())}

    def fit(self, messages: list[Message]) -> list[Message]:
        """The conversation, less as many of its oldest turns as it takes to leave room for an answer."""
        limit = self._max_length
        limit -= min(self._settings.max_tokens, limit // 4)
        first = 1 if messages[0]["role"] == "system" else 0
        while len(messages) > first + 1 and len(self._tokenizer.encode_chat(messages)) > limit:
            messages = messages[:first] + messages[first + 2 :]
        return messages

    def answer(self, prompt: list[int], write: Callable[[str], None], *, continues_prompt: bool = False) -> Answer:
        """Passes the text to `write` as it comes. Ctrl-C ends the answer, which keeps what was written."""
        if not prompt:
            raise UserError("The prompt is empty. Give the model some text to continue.")
        if len(prompt) >= self._max_length:
            raise UserError(
                f"The prompt has {len(prompt)} tokens, but prompt and answer may have {self._max_length} "
                "together. Shorten it, or if the model's context is longer, raise --cache-tokens."
            )
        # The Decoder refuses a request whose longest answer would not fit in its cache.
        self._settings.options["max_tokens"] = min(self._settings.max_tokens, self._max_length - len(prompt))
        answer = Answer(prompt_tokens=len(prompt))
        context = prompt if continues_prompt else []
        before = self._decoder.statistics()
        try:
            pieces = whole_characters(self._tokens(prompt, answer), self._tokenizer.decode, context)
            for piece in until_stop(pieces, self._settings.stops):
                answer.text += piece
                write(piece)
        except KeyboardInterrupt:
            answer.interrupted = True
        finally:
            if self._request is not None:
                self._request.cancel()
        after = self._decoder.statistics()
        answer.drafted, answer.accepted = after.drafted - before.drafted, after.accepted - before.accepted
        return answer

    def _tokens(self, prompt: list[int], answer: Answer) -> Iterator[int]:
        start = time.perf_counter()
        if self._request is None:
            self._request = self._decoder.generate(prompt, **self._settings.options)
        else:
            # A template may rewrite earlier turns, and an answer's text need not encode to the tokens that made it.
            pairs = zip(self._request.tokens(), prompt, strict=False)
            answer.reused_tokens = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            self._request.rewind(answer.reused_tokens)
            self._request.extend(prompt[answer.reused_tokens :], **self._settings.options)

        for token in self._request:
            answer.tokens += 1
            answer.seconds = time.perf_counter() - start
            if answer.tokens == 1:
                answer.first_token_seconds = answer.seconds
            if token.id in self._stop_ids:
                return
            yield token.id
        answer.cut_short = True
