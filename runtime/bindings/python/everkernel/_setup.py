"""From the command's options to a Decoder, and the trace that it leaves."""

import time
from argparse import Namespace
from functools import cached_property
from pathlib import Path

from tqdm import tqdm
from typing_extensions import Unpack

from everkernel import _native
from everkernel._checkpoint import Checkpoint
from everkernel._decoder import Decoder, DecoderOptions
from everkernel._errors import Error, UserError
from everkernel._model import CacheFormat, Model
from everkernel._runtime import Runtime, with_wheels
from everkernel._streams import tell
from everkernel._tasks import PathLike

_TRACE_TASKS = 1024


def is_preset(name: str) -> bool:
    return name in Model.presets() and not Path(name).is_dir()


class Setup:
    """Makes the quick checks first: nobody should download gigabytes to learn that their GPU is too old."""

    def __init__(self, arguments: Namespace, compile_for: int = 0) -> None:
        self._arguments = arguments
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

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._arguments.model, needs_tokenizer=self._arguments.command in ("generate", "chat"))

    def fetch(self) -> Path:
        """The model's folder, with its weights. If it is an adapter's model, `load` merges that adapter."""
        self.checkpoint.fetch_weights()
        self._adapter = self.checkpoint.folder if self.checkpoint.base else None
        return self.checkpoint.model_folder

    def load(self, source: PathLike, **options: Unpack[DecoderOptions]) -> Decoder:
        arguments = self._arguments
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
            )
            self.load_seconds = time.perf_counter() - start
            options["cache_format"] = self.cache_format
            return Decoder(model, **options)

    def read_bandwidth(self) -> float:
        return _native.read_bandwidth(with_wheels({"device": self._arguments.device}))

    def write_trace(self, bytes_per_second: float | None = None) -> None:
        if self._arguments.trace is not None:
            trace = self.runtime.take_trace()
            self._arguments.trace.write_text(trace.json(), encoding="utf-8")
            tell(trace.summary(bytes_per_second or self.read_bandwidth()))
