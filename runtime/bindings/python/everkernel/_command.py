"""`everkernel generate` and `everkernel chat`. Answers go to standard output, and all else to standard error."""

import contextlib
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from everkernel import _native
from everkernel._arguments import parse_arguments
from everkernel._checkpoint import Checkpoint
from everkernel._cuda import wheels_folder
from everkernel._errors import UserError
from everkernel._generator import Answer, Generator
from everkernel._settings import choose_settings
from everkernel._template import Message
from everkernel._tokenizer import TRANSCRIPT_STOP, Tokenizer


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _write(text: str) -> None:
    print(text, end="", flush=True)


def _open_device(name: str) -> _native.Runtime:
    try:
        return _native.Runtime(_native.Device[name], wheels_folder())
    except _native.Error as error:
        raise UserError(f"{error}\n`--device cpu` runs without a GPU.") from error


class _Session:
    """Makes the quick checks first: nobody should download gigabytes to learn that their GPU is too old."""

    def __init__(self, arguments: Namespace) -> None:
        if arguments.model in _native.presets() and not Path(arguments.model).is_dir():
            raise UserError(f"{arguments.model} is a preset, which has no tokenizer. The decode sample runs it.")
        self._arguments = arguments
        self._runtime = _open_device(arguments.device)
        self._checkpoint = Checkpoint(arguments.model)
        self.tokenizer = Tokenizer(self._checkpoint.folder, use_template=not arguments.raw)
        self.settings = choose_settings(self._checkpoint.folder, vars(arguments))
        self.opening: list[Message] = []
        if arguments.system is not None:
            self.opening.append({"role": "system", "content": arguments.system})

    def load(self) -> Generator:
        self._checkpoint.fetch_weights()
        _tell(f"Loading {self._arguments.model} on {self._runtime.device_name}")
        with tqdm(desc="Weights", unit="B", unit_scale=True, leave=False, disable=None) as bar:

            def progress(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)
                if done == total:
                    bar.set_description("Preparing the kernel")

            cache_tokens = self._arguments.cache_tokens or 0
            decoder = _native.Decoder(self._runtime, self._checkpoint.folder, cache_tokens, progress)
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
        if self.settings.options.temperature > 0:
            facts.append(f"seed {self.settings.options.seed}")
        if answer.interrupted:
            facts.append("interrupted")
        elif answer.cut_short:
            at_limit = answer.tokens == self.settings.max_tokens
            facts.append("cut short by --max-tokens" if at_limit else "cut short by the end of the context")
        _tell(f"[{self._runtime.device_name}: {', '.join(facts)}]")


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
            _tell("This model has no chat template, so it continues the prompt.")
    answer = session.load().answer(prompt, _write, continues_prompt=not as_chat)
    session.finish(answer)
    return 128 + signal.SIGINT if answer.interrupted else 0


def _user_lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (Importing it gives `input` line editing.)
    if sys.stdin.isatty():
        _tell("Ctrl-C ends an answer, and Ctrl-D the chat.")
    while True:
        try:
            line = input("> " if at_terminal else "")
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            _tell("\nCtrl-D ends the chat.")
            continue
        except EOFError:
            _write("\n" if at_terminal else "")
            return
        if line.strip():
            yield line


def _chat(arguments: Namespace) -> int:
    session = _Session(arguments)
    if not session.tokenizer.has_template:
        _tell("This model has no chat template, so it continues a plain transcript.")
        session.settings.stops.append(TRANSCRIPT_STOP)
    generator = session.load()
    history, status = session.opening, 0
    for line in _user_lines():
        try:
            messages = generator.fit([*history, {"role": "user", "content": line}])
            answer = generator.answer(session.tokenizer.encode_chat(messages), _write)
            session.finish(answer)
        except (UserError, _native.Error) as error:
            _tell(f"everkernel: {error}")
            status = 1
            continue
        except KeyboardInterrupt:
            _tell("")
            continue
        if len(messages) <= len(history):
            _tell("The context is full, so the oldest turns were dropped.")
        history = [*messages, {"role": "assistant", "content": answer.text}]
    return status


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(words)
    # Bytes that are not text are refused later, with a clear message; text that cannot be shown must not end an answer.
    for stream, errors in (sys.stdin, "surrogateescape"), (sys.stdout, "replace"):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    try:
        return _generate(arguments) if arguments.command == "generate" else _chat(arguments)
    except BrokenPipeError:
        # Python flushes standard output once more at exit, and would complain there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (UserError, _native.Error, OSError) as error:
        _tell(f"everkernel: {error}")
        return error.status if isinstance(error, UserError) else 1
