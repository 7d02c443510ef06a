"""What device source calls the types that NumPy describes, and CUDA's vector types."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from everkernel._buffer import bfloat16


class Vector(NamedTuple):
    """One of CUDA's, such as `float4`."""

    name: str
    dtype: np.dtype[Any]
    length: int

    @property
    def alignment(self) -> int:
        return self.dtype.itemsize if self.length == 3 else min(self.dtype.itemsize * self.length, 16)


_INTEGERS = {"char": 1, "short": 2, "int": 4, "long": 8, "longlong": 8}
_COMPONENTS = (
    {name: f"i{size}" for name, size in _INTEGERS.items()}
    | {f"u{name}": f"u{size}" for name, size in _INTEGERS.items()}
    | {"float": "f4", "double": "f8"}
)
_VECTORS = {
    f"{name}{length}": Vector(f"{name}{length}", np.dtype(code), length)
    for name, code in _COMPONENTS.items()
    for length in range(1, 5)
}

_NUMBERS: dict[np.dtype[Any], str] = {
    **{np.dtype(name): f"std::{name}_t" for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
    np.dtype(np.bool_): "bool",
    np.dtype(np.float16): "everkernel::Fp16",
    bfloat16: "everkernel::Bf16",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
}

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char16_t char32_t char8_t
class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default
delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
typedef typeid typename union unsigned using virtual void volatile wchar_t while xor xor_eq"""


def vector_named(name: object) -> Vector | None:
    return _VECTORS.get(name) if isinstance(name, str) else None


def is_member_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and name not in _KEYWORDS.split()


def _alignment(dtype: np.dtype[Any]) -> int:
    """Of the type that `DeviceTypes` gives it."""
    if dtype in _NUMBERS or dtype.kind == "c":
        return min(dtype.itemsize, 16)
    return max((_alignment(member.base) for _, _, member in _nameable_members(dtype)), default=1)


def _nameable_members(record: np.dtype[Any]) -> list[tuple[int, str, np.dtype[Any]]]:
    """The offset, name and type of each member that C++ can name, and would leave in its place."""
    members = []
    end = 0
    fields: Mapping[str, tuple[Any, ...]] = record.fields or {}
    for name in sorted(record.names or (), key=lambda name: fields[name][1]):
        member, offset = fields[name][:2]
        alignment = _alignment(member.base)
        is_placed = offset >= end and offset % alignment == 0 and record.itemsize % alignment == 0
        if is_member_name(name) and is_placed and member.itemsize > 0:
            members.append((offset, name, member))
            end = offset + member.itemsize
    return members


class DeviceTypes:
    """Names types, and collects the `declarations` that those names need."""

    def __init__(self) -> None:
        self.declarations = ""
        self._records: dict[np.dtype[Any], str] = {}

    def name(self, dtype: np.dtype[Any]) -> str:
        if dtype in _NUMBERS:
            return _NUMBERS[dtype]
        if dtype in (np.complex64, np.complex128):
            return "float2" if dtype == np.complex64 else "double2"
        if dtype not in self._records:
            members = self._members(dtype)
            self._records[dtype] = f"EverkernelRecord{len(self._records)}"
            self.declarations += f"struct {self._records[dtype]} {{ {members}}}; "
        return self._records[dtype]

    def _members(self, record: np.dtype[Any]) -> str:
        def padding(begin: int, end: int) -> str:
            return f"unsigned char everkernel_padding_{begin}[{end - begin}]; " if begin < end else ""

        text, end = "", 0
        for offset, name, member in _nameable_members(record):
            extents = "".join(f"[{extent}]" for extent in member.shape)
            text += f"{padding(end, offset)}{self.name(member.base)} {name}{extents}; "
            end = offset + member.itemsize
        return text + padding(end, record.itemsize)
