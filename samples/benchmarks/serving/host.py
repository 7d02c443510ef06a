"""The server, in a process of its own and on loopback.

A preset has no tokenizer, so every model gets one in which a token above the bytes is a word that spells its id.
"""

import contextlib
import json
import multiprocessing
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import everkernel
import tokenizers
from everkernel.server import create_app, listen, run
from everkernel.text import Engine, Tokenizer

NAME = "model"
FIRST_WORD = 258

_START, _END = "<|start|>", "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "<|start|>assistant\n"
)


def word(token: int) -> str:
    return f" w{token}"


def _save_tokenizer(folder: Path, vocabulary: int) -> None:
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = (word(token).replace(" ", "Ġ") for token in range(FIRST_WORD, vocabulary))
    spellings = [*sorted(byte_level.alphabet()), _START, _END, *words]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: at for at, text in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([_START, _END])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE, "eos_token": _END}))
    (folder / "generation_config.json").write_text("{}")


@dataclass(frozen=True)
class Host:
    port: int
    device: str
    device_name: str
    vocabulary: int
    in_process: Any  # What `before` returned.


_Before = Callable[[Engine, Namespace], Any]


def _serve(arguments: Namespace, before: _Before | None, pipe: Connection) -> None:
    runtime = everkernel.Runtime(device=arguments.device)
    model = everkernel.Model.load(runtime, arguments.model)
    decoder = everkernel.Decoder(model, cache_tokens=arguments.cache_tokens)
    with tempfile.TemporaryDirectory() as folder:
        _save_tokenizer(Path(folder), model.info.vocabulary)
        with Engine(decoder, Tokenizer(folder)) as engine, listen("127.0.0.1", 0) as listener:
            measured = before(engine, arguments) if before else None
            device = runtime.device
            pipe.send(Host(listener.getsockname()[1], device.kind, device.name, model.info.vocabulary, measured))
            run(create_app(engine, NAME), listener)


@contextlib.contextmanager
def serving(arguments: Namespace, before: _Before | None = None) -> Iterator[Host]:
    """`before` runs in the server's process, on the Engine that it then serves."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(arguments, before, writer))
    process.start()
    writer.close()
    try:
        yield reader.recv()
    finally:
        process.terminate()
        process.join(60)
        process.kill()
    if process.exitcode != 0:
        raise RuntimeError(f"At SIGTERM, the server ended with status {process.exitcode}.")
