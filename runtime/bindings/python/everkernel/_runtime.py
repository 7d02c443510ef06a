"""Runtime: owns memory and runs Programs, on the resident GPU kernel or on CPU threads."""

import math
import operator
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray
from typing_extensions import Unpack

from everkernel import _native
from everkernel._buffer import CPU, CUDA, PINNED, Array, Buffer, as_buffer, element_type
from everkernel._cuda import Stream, stream_handle, wheel_folders
from everkernel._errors import InvalidArgument
from everkernel._gemm import Compression, PackedMatrix
from everkernel._reports import DeviceInfo, KernelReport, RuntimeOptions, Statistics, Trace
from everkernel._tasks import Graph, Task, TaskId, TaskType, require_type
from everkernel._uses import InFlight, Uses, require_reachable


def with_wheels(options: RuntimeOptions) -> dict[str, object]:
    wheels = options.get("cuda_wheels")
    return {**options, "cuda_wheels": wheel_folders() if wheels is None else wheels}


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A compiled Graph, resident in device memory. It keeps its tasks' arrays alive."""

    _handle: _native.Program
    _uses: tuple[Uses, ...]


# A frozen one takes longer to make.
@dataclass(eq=False, repr=False)
class Ticket:
    """Stands for one submitted command. Both methods raise its DeviceError if it failed."""

    _handle: _native.Ticket
    _runtime: "Runtime"

    def wait(self) -> None:
        """Returns when all that the command wrote is visible. Ctrl-C ends the wait, and not the command."""
        self._handle.wait()
        self._runtime._in_flight.release()

    def ready(self) -> bool:
        """Whether it has completed. It never blocks."""
        return self._handle.ready()


class Runtime:
    """Any thread may call any method. When a Runtime goes, and at exit, it waits for its commands."""

    def __init__(self, **options: Unpack[RuntimeOptions]) -> None:
        self._handle = _native.make_runtime(with_wheels(options))
        self.device = DeviceInfo(**self._handle.device())
        on_gpu = self.device.kind == "gpu" and not options.get("compile_for")
        self._place = (CUDA, options.get("gpu_index") or 0) if on_gpu else (CPU, 0)
        self._in_flight = InFlight(self._handle)
        weakref.finalize(self, self._in_flight.close)

    def statistics(self) -> Statistics:
        return Statistics(**self._handle.statistics())

    def kernel_report(self) -> KernelReport:
        return KernelReport(**self._handle.kernel_report())

    def allocate(
        self, shape: int | Sequence[int], dtype: DTypeLike = np.uint8, *, memory: Literal["device", "host"] = "device"
    ) -> Buffer:
        """All bits are zero. Both sides reach "host" memory, which suits flags and small results."""
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if any(size < 0 for size in sizes):
            raise InvalidArgument(f"The shape {sizes} has a negative size.")
        type_ = element_type(dtype)
        self._in_flight.release()
        owner, address = self._handle.allocate(math.prod(sizes) * type_.itemsize, memory)
        pinned = memory == "host" and self._place[0] == CUDA
        return Buffer(address, sizes, type_, True, (PINNED, 0) if pinned else self._place, owner, self._handle)

    def upload(self, values: Array) -> Buffer:
        """A new Buffer that holds a copy."""
        source = as_buffer("`values`", values)
        buffer = self.allocate(source.shape, source.dtype)
        self.copy(buffer, source)
        return buffer

    def download(self, array: Array) -> NDArray[Any]:
        """Waits for the submitted commands, then copies the array to the host."""
        source = as_buffer("`array`", array)
        values = np.empty(source.shape, source.dtype)
        self.copy(values, source)
        return values

    def copy(self, to: Array, source: Array) -> None:
        """Waits for the submitted commands, then copies the bytes of `source` to the start of `to`."""
        uses = Uses()
        written, read = uses.take("to", to, True, "", 1), uses.take("source", source, False, "", 1)
        for name, buffer in uses.buffers:
            if buffer._device[0] != CPU:
                require_reachable(f"`{name}`", buffer, self._place)
        self._handle.copy(written.address, written.nbytes, read.address, read.nbytes)
        self._in_flight.release()

    def pack(self, matrix: PackedMatrix, source: Array, *, compress: Compression = "auto") -> PackedMatrix:
        """Packs all rows of a matrix of this shape into memory of its own, which the result keeps, and waits."""
        uses = Uses()
        values = uses.take("source", source, False, "", 1)
        uses.require_reachable(self._place)
        try:
            owner, packed = self._handle.pack({**matrix, "data": None}, values, compress, uses)
        finally:
            self._in_flight.hold(uses)
        address, size = packed["data"]
        data = Buffer(address, (size,), element_type(np.uint8), True, self._place, owner, self._handle)
        return cast(PackedMatrix, packed | {"data": data})

    def add_type(self, task_type: TaskType) -> TaskType:
        """Compiles it into the kernel now. Otherwise the first `compile` or `prepare` that meets it does."""
        self.replace_type(task_type, task_type)
        return task_type

    def replace_type(self, task_type: TaskType, code: TaskType) -> None:
        """Gives `task_type` the code of another with the same arguments and scope, in existing Programs too."""
        require_type("task_type", task_type, TaskType)
        require_type("code", code, TaskType)
        self._handle.install(task_type._handle, code._handle)

    def prepare(self, tasks: Task | Sequence[Task]) -> None:
        """Compiles what the kernel lacks, so that tasks of these types can be submitted."""
        listed = list(tasks) if isinstance(tasks, Sequence) else [tasks]
        for task in listed:
            require_type("tasks", task, Task)
        self._handle.prepare([task._handle for task in listed])

    @overload
    def compile(self, graph: Graph) -> Program: ...
    @overload
    def compile(self, graph: Sequence[Graph]) -> list[Program]: ...
    def compile(self, graph: Graph | Sequence[Graph]) -> Program | list[Program]:
        """Plans a Graph, or several, and runs the compiler at most once."""
        graphs = list(graph) if isinstance(graph, Sequence) else [graph]
        for each in graphs:
            require_type("graph", each, Graph)
            for uses in each._uses:
                uses.require_reachable(self._place)
        handles = self._handle.compile([each._handle for each in graphs])
        programs = [Program(handle, tuple(each._uses)) for handle, each in zip(handles, graphs, strict=True)]
        return programs if isinstance(graph, Sequence) else programs[0]

    def submit(
        self,
        work: Program | Task,
        *,
        changes: Mapping[TaskId, Task | dict[str, Any]] | None = None,
        runs: int | None = None,
        until: Array | None = None,
        after: Stream | None = None,
    ) -> Ticket:
        """Queues a command. It never compiles, and blocks only while the queue is full.

        `changes` gives tasks of a Program other arguments for this submit: all of another task, or a dict of those that
        differ from the Graph's. The command repeats `runs` times, or until the 32-bit word `until` is not zero. It
        starts only after the work now in the stream `after`.
        """
        require_type("work", work, Program, Task)
        if isinstance(work, Task):
            if changes:
                raise InvalidArgument("`changes` are for a Program. Submit another task instead.")
            work._uses.require_reachable(self._place)
        used: list[object] = [work]
        replaced = []
        for task_id, change in changes.items() if changes else ():
            require_type("changes", task_id, TaskId)
            require_type("changes", change, dict, Task)
            task = change if isinstance(change, Task) else task_id._task._with(change)
            task._uses.require_reachable(self._place)
            used.append(task._uses)
            replaced.append((task_id._handle, task._handle))
        options = uses = None
        if runs is not None or until is not None or after is not None:
            used.append(uses := Uses())
            flag = None if until is None else uses.take("until", until, False, "uint32", 4)
            uses.require_reachable(self._place)
            options = {"runs": runs, "until": flag, "after": None if after is None else stream_handle(after)}
        try:
            return Ticket(self._handle.submit(work._handle, replaced, options, uses), self)
        finally:
            self._in_flight.hold(used)

    def run_before(self, stream: Stream) -> None:
        """Makes later work in `stream` wait for the submitted commands, without blocking."""
        self._handle.run_before(stream_handle(stream))

    def park(self) -> None:
        """Waits for the submitted commands, then hands the GPU over. The next submit takes it again."""
        self._handle.park()
        self._in_flight.release()

    def take_trace(self) -> Trace:
        """Parks, and returns what has been recorded since the last call. It needs the option `trace_tasks`."""
        return Trace(self._handle.take_trace())
