"""Matrix products as tasks. <everkernel/gemm.hpp> explains each field."""

from typing import Literal, TypeAlias

from typing_extensions import Required, TypedDict, Unpack

from everkernel import _native
from everkernel._buffer import Array
from everkernel._tasks import Task
from everkernel._uses import Uses

Activation: TypeAlias = Literal["none", "silu", "gelu_tanh"]
Quantization: TypeAlias = Literal["none", "int4", "fp8", "mxfp4", "nvfp4"]
Compression: TypeAlias = Literal["auto", "off", "always"]
Storage: TypeAlias = Literal["plain", "compressed", "kept_plain"]


class PackedMatrix(TypedDict, total=False):
    """`rows` outputs by `columns` inputs, in the private layout that `pack` writes into `data`."""

    data: Array
    rows: Required[int]
    columns: Required[int]
    type: Literal["bf16", "fp16"]
    gated: bool
    quantization: Quantization
    group: int
    storage: Storage


class Gemm(TypedDict, total=False):
    """output = residual + activation(norm(input) weights^T + bias). Input and output are float32 or 16-bit."""

    weights: Required[PackedMatrix]
    rows: Required[int]
    input: Required[Array]
    output: Required[Array]
    norm: Array | None
    norm_epsilon: float
    bias: Array | None
    residual: Array | None
    live_rows: Array | None
    constant_weights: bool
    activation: Activation | None
    scratch: Array | None


def packed_bytes(matrix: PackedMatrix) -> int:
    """The size that its `data` needs without compression."""
    return _native.packed_bytes({**matrix, "data": None})


def pack(matrix: PackedMatrix, source: Array, first_row: int = 0) -> Task:
    """Packs the whole rows in `source` into `matrix`, from its row `first_row` on."""
    uses = Uses()
    return Task(_native.pack(matrix, source, first_row, uses), uses)


def gemm(**description: Unpack[Gemm]) -> list[Task]:
    """The tasks to run in this order. Beyond 32 rows they need a scratch."""
    uses = Uses()
    return [Task(task, uses) for task in _native.gemm(description, uses)]


def gemm_scratch_bytes(rows: int, columns: int) -> int:
    return _native.gemm_scratch_bytes(rows, columns)
