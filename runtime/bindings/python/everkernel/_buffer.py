"""Buffer, and the way from any array to one and back, without a copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from everkernel import _native
from everkernel._errors import InvalidArgument

# NumPy has no such type, so this one stands for it and holds the bits.
bfloat16: np.dtype[Any] = np.dtype([("bfloat16", np.uint16)])

# DLPack's numbers.
CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_NUMPY_TYPES = map(np.dtype, ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", "?"])
_TYPES = {(_CODES[type_.kind], 8 * type_.itemsize): type_ for type_ in _NUMPY_TYPES} | {(4, 16): bfloat16}
_DLPACK_TYPES = {type_: pair for pair, type_ in _TYPES.items()}
_LEGACY_STREAM, _NO_STREAM = 1, -1


class Array(Protocol):
    """A contiguous array of PyTorch, CuPy, NumPy or any other library that speaks DLPack, or a Buffer."""

    def __dlpack__(self) -> Any: ...
    def __dlpack_device__(self) -> tuple[Any, int]: ...


def element_type(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        type_ = bfloat16 if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    except TypeError as error:
        raise InvalidArgument(f"{dtype!r} is no element type. Give one of NumPy's, or everkernel.bfloat16.") from error
    if type_.hasobject or type_.itemsize == 0 or type_.shape or not type_.isnative:
        raise InvalidArgument(f"Tasks cannot use elements of the type {type_}.")
    return type_


def type_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == bfloat16 else str(dtype)


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """Contiguous memory that tasks can reach. `Runtime.allocate` and `Buffer.of` make one.

    `torch.from_dlpack`, `cupy.from_dlpack` and `numpy.from_dlpack` share its memory.
    """

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    writable: bool
    _device: tuple[int, int] = field(repr=False)
    _owner: object = field(repr=False, default=None)
    _runtime: _native.Runtime | None = field(repr=False, default=None)

    @staticmethod
    def of(array: Array) -> "Buffer":
        """The same memory, which stays alive as long as the Buffer."""
        return as_buffer("The array", array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def __getitem__(self, rows: slice) -> "Buffer":
        """A part of the first axis."""
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise InvalidArgument("A Buffer takes only slices without a step. `Runtime.download` gives its elements.")
        part = range(len(self))[rows]
        offset = part.start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, address=self.address + offset, shape=(len(part), *self.shape[1:]))

    def view(self, dtype: DTypeLike) -> "Buffer":
        """The same bytes, as one axis of another type."""
        type_ = element_type(dtype)
        if self.nbytes % type_.itemsize != 0:
            raise InvalidArgument(f"{self.nbytes} bytes are no whole number of {type_name(type_)}.")
        return replace(self, dtype=type_, shape=(self.nbytes // type_.itemsize,))

    def numpy(self) -> NDArray[Any]:
        """The same memory, which must be the host's. It does not wait for commands."""
        if self._device[0] == CUDA:
            raise InvalidArgument("The Buffer is in the GPU's memory. `Runtime.download` copies it to the host.")
        if self.nbytes == 0:
            return np.empty(self.shape, self.dtype)
        interface = {"data": (self.address, not self.writable), "shape": (self.nbytes,), "typestr": "|u1", "version": 3}
        raw = np.asarray(SimpleNamespace(owner=self, __array_interface__=interface))
        return raw.view(self.dtype).reshape(self.shape)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (CPU, 0) if self._device[0] == PINNED else self._device

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if self.dtype not in _DLPACK_TYPES:
            raise BufferError(f"DLPack has no type {self.dtype}. Export `buffer.view(numpy.uint8)`.")
        if self._runtime is not None and self._device[0] == CUDA and stream != _NO_STREAM:
            self._runtime.run_before(_LEGACY_STREAM if stream is None else stream)
        return _native.export_array(self, *_DLPACK_TYPES[self.dtype], *self.__dlpack_device__()).__dlpack__(**options)


def borrowed(span: Sequence[int], dtype: DTypeLike, device: tuple[int, int], writable: bool = False) -> Buffer:
    """Memory that the library keeps alive, from its address and its size in bytes."""
    type_ = np.dtype(dtype)
    return Buffer(span[0], (span[1] // type_.itemsize,), type_, writable, device)


def as_buffer(name: str, array: Any) -> Buffer:
    if isinstance(array, Buffer):
        return array
    if isinstance(array, np.ndarray):  # DLPack has no structured types.
        address, read_only = array.__array_interface__["data"]
        buffer = Buffer(address, array.shape, element_type(array.dtype), not read_only, (CPU, 0), array)
        dense = array.flags.c_contiguous
    elif hasattr(array, "__dlpack__"):
        buffer, dense = _from_dlpack(name, array)
    else:
        raise InvalidArgument(f"{name} must be a Buffer or an array that has __dlpack__, not {type(array).__name__}.")
    if not dense:
        raise InvalidArgument(f"{name} is not contiguous, and it is never copied behind your back. Make it so first.")
    return buffer


def _from_dlpack(name: str, array: Any) -> tuple[Buffer, bool]:
    kind, index = map(int, array.__dlpack_device__())
    if kind not in (CPU, CUDA, PINNED, MANAGED):
        raise InvalidArgument(f"{name} is on DLPack's device type {kind}, which is neither the host nor CUDA.")
    # A task runs long after it is made, so it is the submit that is ordered with a stream.
    options = {"stream": _NO_STREAM} if kind in (CUDA, MANAGED) else {}
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:
            capsule = array.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        raise InvalidArgument(f"{name} cannot be shared: {error}") from error
    owner, address, shape, (code, bits), dense, writable = _native.import_array(capsule)
    if bits % 8 != 0:
        raise InvalidArgument(f"{name} has elements of {bits} bits. View it as bytes.")
    dtype = _TYPES.get((code, bits), np.dtype((np.void, bits // 8)))
    return Buffer(address, shape, dtype, writable, (kind, index), owner), dense
