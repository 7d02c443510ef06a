"""The command's entry, `generate` and `chat`. Answers go to standard output, and all else to standard error."""

import contextlib
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from everkernel._arguments import parse_arguments
from everkernel._bench import bench
from everkernel._errors import Error, UserError
from everkernel._generator import Answer, Generator
from everkernel._jit import compile_ahead, doctor
from everkernel._settings import choose_settings
from everkernel._setup import Setup, is_preset, tell
from everkernel._template import Message
from everkernel._tokenizer import TRANSCRIPT_STOP, Tokenizer


def _write(text: str) -> None:
    print(text, end="", flush=True)


class _Session:
    def __init__(self, arguments: Namespace) -> None:
        if is_preset(arguments.model):
            raise UserError(f"{arguments.model} is a preset, which has no tokenizer. `everkernel bench` runs it.")
        self._arguments = arguments
        self.setup = Setup(arguments)
        self.tokenizer = Tokenizer(self.setup.checkpoint.folder, use_template=not arguments.raw)
        self.settings = choose_settings(self.setup.checkpoint.folder, vars(arguments))
        for note in self.settings.notes:
            tell(note)
        self.opening: list[Message] = []
        if arguments.system is not None:
            self.opening.append({"role": "system", "content": arguments.system})

    def load(self) -> Generator:
        decoder = self.setup.load(self.setup.fetch(), cache_tokens=self._arguments.cache_tokens)
        return Generator(decoder, self.tokenizer, self.settings)

    def finish(self, answer: Answer) -> None:
        """Ends the answer's line, and says how it went."""
        _write("\n")
        generated = f"{answer.tokens} token{'' if answer.tokens == 1 else 's'}"
        if answer.seconds > answer.first_token_seconds:
            generated += f" at {(answer.tokens - 1) / (answer.seconds - answer.first_token_seconds):.1f} tokens/s"
        prompt = f"prompt of {answer.prompt_tokens}"
        if answer.reused_tokens > 0:
            prompt += f" ({answer.prompt_tokens - answer.reused_tokens} new)"
        if answer.tokens > 0:
            prompt += f" in {answer.first_token_seconds:.3f} s"
        facts = [generated, prompt]
        if self.settings.options["temperature"] > 0:
            facts.append(f"seed {self.settings.options['seed']}")
        if answer.drafted > 0:
            facts.append(f"{answer.accepted} of {answer.drafted} drafted tokens right")
        if answer.interrupted:
            facts.append("interrupted")
        elif answer.cut_short:
            at_limit = answer.tokens == self.settings.max_tokens
            facts.append("cut short by --max-tokens" if at_limit else "cut short by the end of the context")
        tell(f"[{self.setup.runtime.device.name}: {', '.join(facts)}]")


def _generate(arguments: Namespace) -> int:
    text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    session = _Session(arguments)
    as_chat = session.tokenizer.has_template
    if as_chat:
        prompt = session.tokenizer.encode_chat([*session.opening, {"role": "user", "content": text}])
    elif session.opening:
        raise UserError("--system needs a chat template, and none is in use. Put that text into the prompt.")
    else:
        prompt = session.tokenizer.encode(text)
        if not arguments.raw:
            tell("This model has no chat template, so it continues the prompt.")
    answer = session.load().answer(prompt, _write, continues_prompt=not as_chat)
    session.finish(answer)
    session.setup.write_trace()
    return 128 + signal.SIGINT if answer.interrupted else 0


def _user_lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (Importing it gives `input` line editing.)
    if sys.stdin.isatty():
        tell("Ctrl-C ends an answer, and Ctrl-D the chat.")
    while True:
        try:
            line = input("> " if at_terminal else "")
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            tell("\nCtrl-D ends the chat.")
            continue
        except EOFError:
            _write("\n" if at_terminal else "")
            return
        if line.strip():
            yield line


def _chat(arguments: Namespace) -> int:
    session = _Session(arguments)
    if not session.tokenizer.has_template:
        tell("This model has no chat template, so it continues a plain transcript.")
        session.settings.stops.append(TRANSCRIPT_STOP)
    generator = session.load()
    history, status = session.opening, 0
    for line in _user_lines():
        try:
            messages = generator.fit([*history, {"role": "user", "content": line}])
            answer = generator.answer(session.tokenizer.encode_chat(messages), _write)
            session.finish(answer)
        except (UserError, Error) as error:
            tell(f"everkernel: {error}")
            status = 1
            continue
        except KeyboardInterrupt:
            tell("")
            continue
        if len(messages) <= len(history):
            tell("The context is full, so the oldest turns were dropped.")
        history = [*messages, {"role": "assistant", "content": answer.text}]
    session.setup.write_trace()
    return status


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(words)
    # Bytes that are not text are refused later, with a clear message; text that cannot be shown must not end an answer.
    for stream, errors in (sys.stdin, "surrogateescape"), (sys.stdout, "replace"):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    try:
        commands = {"generate": _generate, "chat": _chat, "bench": bench, "compile": compile_ahead, "doctor": doctor}
        return commands[arguments.command](arguments)
    except BrokenPipeError:
        # Python flushes standard output once more at exit, and would complain there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (UserError, Error, OSError) as error:
        tell(f"everkernel: {error}")
        return error.status if isinstance(error, UserError) else 1
