"""How a Runtime is set up, and what it tells about itself. <everkernel/options.hpp> explains each field."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from everkernel import _native
from everkernel._tasks import PathLike


class RuntimeOptions(TypedDict, total=False):
    """Times are in seconds. `cuda_wheels` is by default every `nvidia` folder on Python's path."""

    device: Literal["auto", "gpu", "cpu"]
    gpu_index: int
    sms: int
    idle_time: float | None
    longest_stay: float | None
    deadline: float | None
    nvrtc_home: PathLike | None
    cuda_wheels: Sequence[PathLike]
    check_architecture: int
    compile_for: int
    trace_tasks: int
    check_indices: bool
    on_warning: Callable[[str], None] | None
    on_compile: Callable[[str], None] | None


@dataclass(frozen=True)
class DeviceInfo:
    kind: Literal["gpu", "cpu"]
    name: str
    sms: int
    architecture: int
    memory_bytes: int
    display_watchdog: bool


@dataclass(frozen=True)
class KernelReport:
    registers: int
    stack_bytes: int
    spill_bytes: int
    serialised_wgmma: bool
    from_cache: bool
    log: str
    compiler: str
    jit_seconds: float
    blocks_per_sm: int


@dataclass(frozen=True)
class Statistics:
    launches: int
    commands: int
    kernel_builds: int
    driver_calls: int
    peak_memory_bytes: int


@dataclass(frozen=True)
class TaskTimes:
    type: str
    tasks: int
    bytes: int
    path_us: float
    waiting_us: float


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """What each SM did, and when."""

    _handle: _native.Trace

    def json(self) -> str:
        """The timeline, in the format that Perfetto opens."""
        return self._handle.json()

    def times(self) -> list[TaskTimes]:
        """An entry for each task type, the costliest first."""
        return [TaskTimes(**entry) for entry in self._handle.times()]

    def summary(self, bytes_per_second: float) -> str:
        """`times` as a table, with each task's floor at this speed."""
        return self._handle.summary(bytes_per_second)
