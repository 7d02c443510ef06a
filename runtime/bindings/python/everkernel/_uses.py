"""The arrays that a task or a command uses: they are checked when it is made, and live as long as it may run."""

import ctypes
import signal
import threading
from collections import deque
from collections.abc import Container
from typing import Any

import numpy as np

from everkernel import _native
from everkernel._buffer import CPU, CUDA, Buffer, as_buffer, type_name
from everkernel._errors import DeviceError, InvalidArgument, Timeout

_NUMBER_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def _fits(given: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    # PyTorch has few operations on unsigned integers, so the sign does not matter.
    return given == wanted or (given.kind in "iu" and wanted.kind in "iu" and given.itemsize == wanted.itemsize)


class Uses:
    """The extension calls its methods for each Span of a struct that it fills."""

    def __init__(self, *others: object) -> None:
        self.buffers: list[tuple[str, Buffer]] = []
        self._others = others
        self._reachable_from: tuple[int, int] | None = None

    def without(self, names: Container[str]) -> "Uses":
        rest = Uses(*self._others)
        rest.buffers = [entry for entry in self.buffers if entry[0] not in names]
        return rest

    def take(self, name: str, array: object, writes: bool, element: np.dtype[Any] | str, element_bytes: int) -> Buffer:
        """Without an `element`, any array will do that holds a whole number of `element_bytes`."""
        buffer = array if isinstance(array, Buffer) else as_buffer(f"`{name}`", array)
        given = buffer.dtype
        if writes and not buffer.writable:
            raise InvalidArgument(f"`{name}` is written, but the array is read-only.")
        # NumPy takes microseconds to compare a type with "".
        if (
            element is not given
            and (not isinstance(element, str) or element)
            and not _fits(given, wanted := np.dtype(element))
        ):
            raise InvalidArgument(f"`{name}` must hold {type_name(wanted)}, not {type_name(given)}.")
        if element_bytes > 1 and buffer.nbytes % element_bytes != 0:
            raise InvalidArgument(f"`{name}` has {buffer.nbytes} bytes, but holds elements of {element_bytes} each.")
        if buffer.address % given.alignment != 0:
            raise InvalidArgument(f"`{name}` must be aligned to {given.alignment} bytes.")
        self.buffers.append((name, buffer))
        self._reachable_from = None
        return buffer

    def number_type(self, name: str) -> str:
        """Of the array that was taken last."""
        given = type_name(self.buffers[-1][1].dtype)
        if given not in _NUMBER_TYPES:
            raise InvalidArgument(f"`{name}` must hold float32, float16 or bfloat16, not {given}.")
        return _NUMBER_TYPES[given]

    def integer_bytes(self, name: str) -> int:
        """Of the array that was taken last."""
        given = self.buffers[-1][1].dtype
        if given.kind not in "iu" or given.itemsize < 4:
            raise InvalidArgument(f"`{name}` must hold integers of 4 or 8 bytes, not {type_name(given)}.")
        return given.itemsize

    def require_reachable(self, device: tuple[int, int]) -> None:
        if self._reachable_from == device:
            return
        for name, buffer in self.buffers:
            if buffer._device != device:
                require_reachable(f"`{name}`", buffer, device)
        self._reachable_from = device


def require_reachable(name: str, buffer: Buffer, device: tuple[int, int]) -> None:
    """A task that touched such memory would cost the process its CUDA context, or its life."""
    kind, index = buffer._device
    if kind in (CPU, CUDA) and buffer._device != device and buffer.nbytes > 0:
        place = "in ordinary host memory" if kind == CPU else f"on GPU {index}"
        here = "the CPU" if device[0] == CPU else f"GPU {device[1]}"
        raise InvalidArgument(f"{name} is {place}, but this Runtime runs on {here}. Move the array there.")


class InFlight:
    """Keeps what commands use until they have completed, whatever the caller drops."""

    def __init__(self, runtime: _native.Runtime) -> None:
        self._runtime = runtime
        self._held: deque[tuple[int, object]] = deque()
        self._releasing = threading.Lock()

    def hold(self, used: object) -> None:
        """Until the commands submitted so far have completed."""
        try:
            self._held.append((self._runtime.submitted(), used))
            self.release()
        except DeviceError:
            pass  # In a child of `fork`, nothing runs.

    def release(self) -> None:
        if not self._releasing.acquire(False):
            return
        try:
            completed = self._runtime.completed()
            while self._held and self._held[0][0] <= completed:
                self._held.popleft()
        finally:
            self._releasing.release()

    def close(self) -> None:
        """When the Runtime goes, or at exit, where no task may outlive the arrays or the interpreter."""
        if threading.current_thread() is (main := threading.main_thread()) and not main.is_alive():
            _let_ctrl_c_kill()
        try:
            self._runtime.close()
        except Timeout:
            # A task still runs, so nothing that it uses can ever be freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        except DeviceError:
            pass  # The device is lost, or is the parent process's.


def _let_ctrl_c_kill() -> None:
    """The wait at exit cannot be given up, but the process can."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
