"""What a block is written with. docs/blocks.md is the guide, and the C++ headers explain each field."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar, cast

from typing_extensions import Required, TypedDict, Unpack

from everkernel import _native
from everkernel._buffer import Buffer, borrowed, element_type
from everkernel._errors import InvalidArgument
from everkernel._gemm import Activation, PackedMatrix
from everkernel._tasks import Task, require_type
from everkernel._uses import Uses

NumberType: TypeAlias = Literal["bf16", "fp16", "fp32"]
_ELEMENTS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class Shape(TypedDict, total=False):
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocabulary: int
    context: int


class Norm(TypedDict, total=False):
    module: str
    kind: Literal["rms", "rms_plus_one", "layer"]


class Projection(TypedDict, total=False):
    modules: list[str]
    bias: bool
    transposed: bool


class MatrixShape(TypedDict, total=False):
    outputs: Required[list[int]]
    inputs: Required[int]
    gated: bool
    sensitive: bool


class StoredVector(TypedDict, total=False):
    tensor: Required[str]
    shape: Required[Sequence[int]]
    offset: float
    interleaved: bool
    factor: float


class PagedKv(TypedDict, total=False):
    kv_heads: Required[int]
    head_dim: Required[int]
    window: int
    name: str


class Vector(TypedDict):
    index: int


class Matrix(TypedDict):
    index: int
    member: int


class NormWeights(TypedDict, total=False):
    gains: Vector
    bias: Vector


class Pages(TypedDict):
    index: int


class State(TypedDict):
    index: int


class Value(TypedDict):
    index: int
    width: int
    type: NumberType


class Input(TypedDict, total=False):
    value: Required[Value]
    can_poll: bool


class Output(TypedDict, total=False):
    width: Required[int]
    type: NumberType
    can_hand_off: bool
    updates: int | None


class Scratch(TypedDict):
    name: str
    bytes: int


class Operand(NamedTuple):
    """A `Handed` view takes it whole."""

    data: Buffer
    polled: bool


@dataclass(frozen=True)
class Operands:
    """The memory of one operation in one step. Give it only to the tasks that the operation returns."""

    rows: int
    sequences: Buffer
    live_rows: Buffer
    state_rows: Buffer
    inputs: list[Operand]
    outputs: list[Operand]
    vectors: list[Buffer]
    matrices: list[PackedMatrix]
    states: list[Buffer]
    scratch: Buffer


class Operation(TypedDict, total=False):
    inputs: Sequence[Input]
    outputs: Sequence[Output]
    vectors: Sequence[Vector]
    matrices: Sequence[Matrix]
    states: Sequence[State]
    scratch: Scratch
    tasks: Required[Callable[[Operands], Sequence[Task]]]


class LinearOptions(TypedDict, total=False):
    norm: NormWeights
    activation: Activation | None
    residual: Value | None
    type: NumberType


class AttentionOptions(TypedDict, total=False):
    rope_frequencies: Vector
    scale: float
    soft_cap: float
    sinks: Vector
    qk_norm: Vector
    both_ways: bool


_Native = TypeVar("_Native")


class Loan(Generic[_Native]):
    """Something of the library's that is gone once a call returns."""

    def __init__(self, native: _Native, refusal: str) -> None:
        self._held = [native]
        self._refusal = refusal

    def __enter__(self) -> "Loan[_Native]":
        return self

    def __exit__(self, *_: object) -> None:
        self._held.clear()

    def get(self) -> _Native:
        if not self._held:
            raise InvalidArgument(self._refusal)
        return self._held[0]


class Declarations:
    """Given to each block once, before any weights are read."""

    def __init__(self, loan: Loan[_native.Declarations]) -> None:
        self._loan = loan
        self.shape = cast(Shape, loan.get().shape())

    def matrix(self, projection: Projection, **shape: Unpack[MatrixShape]) -> Matrix:
        return self.stack([projection], **shape)[0]

    def stack(self, members: Sequence[Projection], **shape: Unpack[MatrixShape]) -> list[Matrix]:
        return cast(list[Matrix], self._loan.get().stack(members, shape))

    def stacked_tensor(
        self, tensor: str, count: int, transposed: bool = False, interleaved: bool = False, **shape: Unpack[MatrixShape]
    ) -> list[Matrix]:
        """A stack from one tensor of [count][outputs][inputs]. If `interleaved`, a gate and its partner take turns."""
        return cast(list[Matrix], self._loan.get().stacked_tensor(tensor, count, shape, transposed, interleaved))

    def table(self, module: str, rows: int, width: int) -> Matrix:
        """A matrix for `StepBuilder.embed`."""
        return cast(Matrix, self._loan.get().table(module, rows, width))

    def vector(self, tensor: str, shape: Sequence[int]) -> Vector:
        return self.joined_vector([{"tensor": tensor, "shape": shape}])

    def joined_vector(self, parts: Sequence[StoredVector]) -> Vector:
        """Several tensors, one after the other."""
        return cast(Vector, self._loan.get().vector(parts))

    def constant(self, values: Sequence[float]) -> Vector:
        return cast(Vector, self._loan.get().constant(values))

    def norm(self, norm: Norm, size: int) -> NormWeights:
        return cast(NormWeights, self._loan.get().norm(norm, size))

    def pages(self, **kv: Unpack[PagedKv]) -> Pages:
        return cast(Pages, self._loan.get().pages(kv))

    def state(self, size: int) -> State:
        """A recurrent state of `size` bytes for each sequence."""
        return cast(State, self._loan.get().state(size))


def _operands(given: dict[str, Any], operation: Operation, device: tuple[int, int]) -> Operands:
    def values(key: str, types: list[NumberType]) -> list[Operand]:
        return [
            Operand(borrowed(each["data"], element_type(_ELEMENTS[type_]), device, key == "outputs"), each["polled"])
            for each, type_ in zip(given[key], types, strict=True)
        ]

    matrices = [matrix | {"data": borrowed(matrix["data"], "u1", device, True)} for matrix in given["matrices"]]
    return Operands(
        rows=given["rows"],
        sequences=borrowed(given["sequences"], "i4", device),
        live_rows=borrowed(given["live_rows"], "i4", device),
        state_rows=borrowed(given["state_rows"], "i4", device),
        inputs=values("inputs", [each["value"]["type"] for each in operation.get("inputs") or ()]),
        outputs=values("outputs", [each.get("type") or "fp32" for each in operation.get("outputs") or ()]),
        vectors=[borrowed(vector, "f4", device) for vector in given["vectors"]],
        matrices=matrices,
        states=[borrowed(states, "u1", device, writable=True) for states in given["states"]],
        scratch=borrowed(given["scratch"], "u1", device, writable=True),
    )


class StepBuilder:
    """Given to each block in turn, for each step that is planned."""

    def __init__(self, loan: Loan[_native.StepBuilder], device: tuple[int, int], used: list[Uses]) -> None:
        self._loan = loan
        self._device = device
        self._used = used
        self.rows = loan.get().rows()
        self.type = cast(NumberType, loan.get().type())
        self.norm_epsilon = loan.get().norm_epsilon()

    def linear(self, matrix: Matrix, value: Value, **options: Unpack[LinearOptions]) -> Value:
        """residual + activation(matrix norm(value) + bias)"""
        return cast(Value, self._loan.get().linear(matrix, value, options))

    def attention(self, pages: Pages, qkv: Value, **options: Unpack[AttentionOptions]) -> Value:
        return cast(Value, self._loan.get().attention(pages, qkv, options))

    def norm(self, weights: NormWeights, value: Value, residual: Value | None = None) -> Value:
        return cast(Value, self._loan.get().norm(weights, value, residual))

    def embed(self, table: Matrix, scale: float = 1, fallback: int = 0) -> Value:
        """`scale` times each token's row of `table`. An id that the table lacks stands for `fallback`."""
        return cast(Value, self._loan.get().embed(table, scale, fallback))

    def add(self, **operation: Unpack[Operation]) -> list[Value]:
        """Adds tasks of your own, and returns their outputs."""
        make = operation["tasks"]

        def native_tasks(given: dict[str, Any]) -> list[_native.Task]:
            tasks = list(make(_operands(given, operation, self._device)))
            for task in tasks:
                require_type("tasks", task, Task)
                task._uses.require_reachable(self._device)
                self._used.append(task._uses)
            return [task._handle for task in tasks]

        return cast(list[Value], self._loan.get().add({**operation, "tasks": native_tasks}))

    def keep(self, name: str, value: Value) -> None:
        """Names a value for the blocks that follow."""
        self._loan.get().keep(name, value)

    def kept(self, name: str) -> Value:
        return cast(Value, self._loan.get().kept(name))


Build: TypeAlias = Callable[[StepBuilder, Value], Value]
Block: TypeAlias = Callable[[Declarations], Build]


def native_build(build: _native.Build) -> Build:
    return lambda step, hidden: cast(Value, step._loan.get().build(build, hidden))
