"""Model: a checkpoint, packed into a Runtime's memory. <everkernel/model.hpp> explains each field."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from typing_extensions import Required, TypedDict, Unpack

from everkernel import _native
from everkernel._attention import KvType
from everkernel._buffer import CPU, Array
from everkernel._families import native_family
from everkernel._gemm import Compression, Quantization
from everkernel._runtime import Runtime
from everkernel._tasks import Graph, PathLike, require_type
from everkernel._uses import Uses
from everkernel.family import Family


@dataclass(frozen=True)
class ModelInfo:
    name: str
    random_weights: bool
    type: Literal["bf16", "fp16"]
    quantization: Quantization
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocabulary: int
    context: int
    windows: list[int]
    eos_ids: list[int]
    weight_bytes: int
    step_weight_bytes: int
    kv_bytes_per_token: int
    state_bytes: int
    parameters: int
    experts: int
    expert_choices: int
    expert_parameters: int
    drafter: str
    drafter_bytes: int


class ExpertReads(TypedDict):
    steps: int
    experts: float
    step_weight_bytes: int


class LoadOptions(TypedDict, total=False):
    dtype: Literal["bf16", "fp16"] | None
    adapter: PathLike | None
    quantize: Quantization | None
    compress: Compression | None
    families: Sequence[Family]
    progress: Callable[[int, int], None] | None
    draft: PathLike | None
    draft_quantize: Quantization | None


@dataclass(frozen=True)
class CheckpointFiles:
    folder: Path
    missing: list[str]
    base: str = ""


def _native_options(options: LoadOptions, device: tuple[int, int], used: list[Uses]) -> dict[str, object]:
    families = [native_family(family, device, used) for family in options.get("families") or ()]
    draft = options.get("draft")
    paths = {
        "adapter": os.fsdecode(options.get("adapter") or ""),
        "draft": None if draft is None else os.fsdecode(draft),
    }
    return {**options, **paths, "families": families}


class CacheFormat(TypedDict, total=False):
    page_tokens: int | None
    type: KvType | None


class ForwardStep(TypedDict, total=False):
    rows: Required[int]
    hidden: Required[Array]
    sequences: Required[Array]
    page_table: Required[Array]
    cache: Required[Array]
    workspace: Required[Array]
    live_rows: Array | None
    logits: Array | None
    final_hidden: Array | None
    cache_format: CacheFormat
    window_cache: Array | None
    window_page_table: Array | None
    logit_rows: Array | None
    live_logit_rows: Array | None
    states: Array | None
    state_rows: Array | None
    separate_rows: bool
    discards_hidden: bool
    tokens: Array | None


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Weights, which never change. `Model.load` makes one."""

    runtime: Runtime
    info: ModelInfo
    _handle: _native.Model
    _uses: Uses

    @staticmethod
    def load(runtime: Runtime, source: PathLike, **options: Unpack[LoadOptions]) -> "Model":
        """Loads a Hugging Face folder; or else makes one of `presets()`, or loads a Hub id from the Hub's cache."""
        require_type("runtime", runtime, Runtime)
        runtime._handle.drain()
        runtime._in_flight.release()  # An earlier model may be waiting there to be freed.
        used: list[Uses] = []
        handle = _native.load_model(runtime._handle, source, _native_options(options, runtime._place, used))
        return Model(runtime, ModelInfo(**handle.info()), handle, Uses(handle, used))

    @staticmethod
    def inspect(source: PathLike, **options: Unpack[LoadOptions]) -> ModelInfo:
        """Reads only what describes the model, which is quick. The sizes of its weights are upper bounds."""
        return ModelInfo(**_native.inspect_model(source, _native_options(options, (CPU, 0), [])))

    @staticmethod
    def settings_files() -> list[str]:
        """The small files that describe a model. A checkpoint has only some of them."""
        return _native.settings_files()

    @staticmethod
    def check_files(
        folder: PathLike, listing: Sequence[str] | None = None, **options: Unpack[LoadOptions]
    ) -> CheckpointFiles:
        """Makes the checks that need no weights, and names the files of weights that are still to be fetched."""
        found, missing, base = _native.check_files(folder, listing, _native_options(options, (CPU, 0), []))
        return CheckpointFiles(Path(os.fsdecode(found)), missing, base)

    @staticmethod
    def presets() -> list[str]:
        return _native.presets()

    @staticmethod
    def drafter_presets() -> list[str]:
        """Those that can only draft."""
        return _native.drafter_presets()

    def cache_bytes(
        self, pages: int, cache_format: CacheFormat | None = None, layers: Literal["all", "global", "windowed"] = "all"
    ) -> int:
        return self._handle.cache_bytes(pages, cache_format or {}, layers)

    def workspace_bytes(self, rows: int, cache_format: CacheFormat | None = None) -> int:
        return self._handle.workspace_bytes(rows, cache_format or {})

    def expert_reads(self, rows: int) -> ExpertReads:
        """What the steps with so many rows in use have read, on average. It waits for the submitted commands."""
        self.runtime._handle.drain()
        return cast(ExpertReads, self._handle.expert_reads(rows))

    def embed(self, graph: Graph, tokens: Array, hidden: Array) -> None:
        """Adds the lookup of `tokens` into `hidden`."""
        uses = self._used_by(graph)
        self._handle.embed(graph._handle, tokens, hidden, uses)

    def forward(self, graph: Graph, **step: Unpack[ForwardStep]) -> None:
        """Adds one forward step."""
        uses = self._used_by(graph)
        self._handle.forward(graph._handle, step, uses)

    def _used_by(self, graph: Graph) -> Uses:
        require_type("graph", graph, Graph)
        graph._uses.append(Uses(self._uses))
        return graph._uses[-1]
