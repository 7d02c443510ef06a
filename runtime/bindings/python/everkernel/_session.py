"""`everkernel generate` and `everkernel chat`."""

import secrets
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from typing import cast

from everkernel._arguments import DEFAULT_MAX_TOKENS
from everkernel._errors import Error, UserError
from everkernel._interrupts import INTERRUPTED, raising_at_ctrl_c
from everkernel._setup import TextSetup
from everkernel._streams import checked, read_line, read_prompt, require_input, tell, write
from everkernel.text import Answer, Conversation, Engine, Message, Options, Prompt, Stream


class _Session:
    def __init__(self, arguments: Namespace) -> None:
        self._arguments = arguments
        self.opening: list[Message] = []
        if arguments.system is not None:
            self.opening.append({"role": "system", "content": checked(arguments.system)})
        for stop in arguments.stop or ():
            checked(stop)
        given = {name: value for name, value in vars(arguments).items() if name in Options.__annotations__}
        self.setup = TextSetup(arguments, given)
        config = self.setup.config
        self._samples = config.sampling(given)["temperature"] != 0
        if arguments.max_tokens is not None:
            self._max_tokens_source = "--max-tokens"
        elif "max_new_tokens" in config.values:
            self._max_tokens_source = f"max_new_tokens in {config.file.name} (--max-tokens)"
        else:
            self._max_tokens_source, given["max_tokens"] = "the default (--max-tokens)", DEFAULT_MAX_TOKENS
        # One seed serves all turns of a chat, so that the reported one repeats it.
        given["seed"] = secrets.randbits(32) if arguments.seed is None else arguments.seed
        # Standard output gets all that the model writes, its reasoning too.
        self.options = cast(Options, given | {"parse": False})

    def load(self) -> Engine:
        self._engine = self.setup.load(warm_up=False, cache_tokens=self._arguments.cache_tokens)
        return self._engine

    def length_limit(self) -> str:
        """What bounds prompt and answer together."""
        longest = self._engine.decoder.max_length()
        if longest < self._engine.decoder.model.info.context:
            return f"the cache of {longest} tokens (--cache-tokens)"
        return f"the model's context of {longest} tokens"

    def show(self, begin: Callable[[], Stream]) -> int | None:
        """Writes an answer as it comes, and says how it went. If Ctrl-C ends it, returns how much was written."""
        before = self._engine.decoder.statistics()
        stream, start, written, interrupted = begin(), time.perf_counter(), 0, False
        try:
            with stream:
                for delta in stream:
                    written += len(delta.text)
                    write(delta.text)
        except KeyboardInterrupt:
            interrupted = True
        answer, seconds, after = stream.answers[0], time.perf_counter() - start, self._engine.decoder.statistics()
        write("\n")
        facts = self._counts(answer, seconds)
        if after.drafted > before.drafted:
            facts.append(f"{after.accepted - before.accepted} of {after.drafted - before.drafted} drafted tokens right")
        if interrupted:
            facts.append("interrupted")
        elif answer.cut_by is not None:
            limit = self._max_tokens_source if answer.cut_by == "max_tokens" else self.length_limit()
            facts.append(f"cut short by {limit}")
        tell(f"[{self.setup.runtime.device.name}: {', '.join(facts)}]")
        return written if interrupted else None

    def _counts(self, answer: Answer, seconds: float) -> list[str]:
        usage = answer.usage
        generated = f"{usage.tokens} token{'' if usage.tokens == 1 else 's'}"
        prompt = f"prompt of {usage.prompt_tokens}"
        if usage.first_token_seconds is not None:
            if usage.tokens > 1 and seconds > usage.first_token_seconds:
                generated += f" at {(usage.tokens - 1) / (seconds - usage.first_token_seconds):.1f} tokens/s"
            if usage.cached_tokens > 0:
                prompt += f" ({usage.prompt_tokens - usage.cached_tokens} new)"
            prompt += f" in {usage.first_token_seconds:.3f} s"
        return [generated, prompt, *([f"seed {answer.seed}"] if self._samples else [])]


def generate(arguments: Namespace) -> int:
    text = read_prompt() if arguments.prompt == "-" else checked(arguments.prompt)
    session = _Session(arguments)
    tokenizer = session.setup.tokenizer
    prompt: Prompt
    # A prompt that cannot be tokenised is refused before the weights are fetched.
    if tokenizer.has_template:
        tokenizer.encode_chat(prompt := [*session.opening, {"role": "user", "content": text}])
    elif session.opening:
        raise UserError("--system needs a chat template, and none is in use. Put that text into the prompt.")
    elif arguments.raw:
        prompt = tokenizer.encode_raw(text)
    else:
        tell("This model has no chat template, so it continues the prompt.")
        prompt = tokenizer.encode_text(text)
    with session.load() as engine, raising_at_ctrl_c():
        written = session.show(lambda: engine.generate(prompt, **session.options))
    session.setup.write_trace()
    return 0 if written is None else INTERRUPTED


def _answer(session: _Session, conversation: Conversation, line: str) -> None:
    def begin() -> Stream:
        dropped, stream = conversation.dropped, conversation.say(line)
        if conversation.dropped > dropped:
            tell(f"The conversation is too long for {session.length_limit()}, so the oldest turns were dropped.")
        return stream

    conversation.interrupt(session.show(begin))


def _converse(session: _Session, conversation: Conversation) -> int:
    status = 0
    while True:
        line = None
        try:
            if (line := read_line()) is None:
                return status
            if line.strip():
                _answer(session, conversation, line)
        except Error as error:
            if line is None:
                raise  # Nothing after bad input can be trusted to be a turn.
            tell(f"everkernel: {error}")
            status = 1
        except KeyboardInterrupt:
            conversation.interrupt()
            if not sys.stdin.isatty():
                raise
            tell("\nCtrl-D ends the chat.")


def chat(arguments: Namespace) -> int:
    require_input()
    session = _Session(arguments)
    if not session.setup.tokenizer.has_template:
        tell("This model has no chat template, so it continues a plain transcript.")
    with session.load() as engine:
        if sys.stdin.isatty():
            tell("Ctrl-C ends an answer, and Ctrl-D the chat.")
        with raising_at_ctrl_c():
            status = _converse(session, engine.conversation(session.opening, **session.options))
    session.setup.write_trace()
    return status
