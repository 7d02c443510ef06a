"""From the command's options to a Decoder or an Engine, and the trace that it leaves."""

import time
from argparse import Namespace
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm import tqdm
from typing_extensions import Unpack

from everkernel import _native
from everkernel._checkpoint import Checkpoint
from everkernel._decoder import Decoder, DecoderOptions
from everkernel._draft_source import DraftSource
from everkernel._errors import Error, UserError
from everkernel._model import CacheFormat, Model
from everkernel._runtime import Runtime, with_wheels
from everkernel._streams import tell
from everkernel._tasks import PathLike
from everkernel.text import Engine, Tokenizer
from everkernel.text._settings import GenerationConfig

_TRACE_TASKS = 1024


def is_preset(name: str) -> bool:
    return name in Model.presets() and not Path(name).is_dir()


class Setup:
    """Makes the quick checks first: nobody should download gigabytes to learn that their GPU is too old."""

    def __init__(self, arguments: Namespace, compile_for: int = 0, *, needs_tokenizer: bool = False) -> None:
        self._arguments, self._needs_tokenizer = arguments, needs_tokenizer
        self._adapter: Path | None = None
        self.load_seconds = 0.0
        self.cache_format = CacheFormat(page_tokens=arguments.page_size, type=arguments.kv_dtype)
        if arguments.trace is not None:
            arguments.trace.open("a").close()
        trace_tasks = 0 if arguments.trace is None else _TRACE_TASKS
        try:
            self.runtime = Runtime(device=arguments.device, trace_tasks=trace_tasks, compile_for=compile_for)
        except Error as error:
            if compile_for != 0:
                raise
            raise UserError(f"{error}\n`--device cpu` runs without a GPU.") from error
        self._draft = DraftSource(arguments.draft, arguments.draft_tokens)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._arguments.model, needs_tokenizer=self._needs_tokenizer)

    def fetch(self) -> Path:
        """The model's folder, with its weights. If it is an adapter's model, `load` merges that adapter."""
        self.checkpoint.fetch_weights()
        self._adapter = self.checkpoint.folder if self.checkpoint.base else None
        return self.checkpoint.model_folder

    def load(self, source: PathLike, **options: Unpack[DecoderOptions]) -> Decoder:
        arguments, draft = self._arguments, self._draft.fetch()
        tell(f"Loading {arguments.model} on {self.runtime.device.name}")
        with tqdm(desc="Weights", unit="B", unit_scale=True, leave=False, disable=None) as bar:

            def progress(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)
                if done == total:
                    bar.set_description("Preparing the kernel")

            start = time.perf_counter()
            model = Model.load(
                self.runtime,
                source,
                progress=progress,
                adapter=self._adapter,
                dtype=arguments.dtype,
                quantize=arguments.quantize,
                compress=arguments.compress,
                draft=draft,
                draft_quantize=arguments.draft_quantize,
            )
            self.load_seconds = time.perf_counter() - start
            options["cache_format"] = self.cache_format
            options["draft_tokens"] = arguments.draft_tokens
            return Decoder(model, **options)

    def read_bandwidth(self) -> float:
        return _native.read_bandwidth(with_wheels({"device": self._arguments.device}))

    def write_trace(self, bytes_per_second: float | None = None) -> None:
        if self._arguments.trace is not None:
            trace = self.runtime.take_trace()
            self._arguments.trace.write_text(trace.json(), encoding="utf-8")
            tell(trace.summary(bytes_per_second or self.read_bandwidth()))


class TextSetup:
    """For the commands that need text. It checks the tokenizer, the template and `options` before any download."""

    def __init__(self, arguments: Namespace, options: Mapping[str, Any] | None = None) -> None:
        if is_preset(arguments.model):
            raise UserError(f"{arguments.model} is a preset, which has no tokenizer. `everkernel bench` runs it.")
        self._setup = Setup(arguments, needs_tokenizer=True)
        self.runtime, self.write_trace, checkpoint = (
            self._setup.runtime,
            self._setup.write_trace,
            self._setup.checkpoint,
        )
        self.tokenizer = Tokenizer(checkpoint.tokenizer_folder, use_template=not getattr(arguments, "raw", False))
        self.config = GenerationConfig(checkpoint.model_folder)
        self.config.choose(options or {})
        for note in self.tokenizer.notes + self.config.notes(options or {}):
            tell(note)

    def load(self, *, warm_up: bool = True, **options: Unpack[DecoderOptions]) -> Engine:
        folder = self._setup.fetch()
        return Engine(self._setup.load(folder, **options), self.tokenizer, settings=folder, warm_up=warm_up)
