"""The argument struct of a task type: how it is declared, where C++ puts its fields, and its bytes."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from everkernel import _native
from everkernel._buffer import Buffer, borrowed, element_type
from everkernel._errors import InvalidArgument
from everkernel._uses import Uses

MAX_NESTING = 16


class _View:
    """Without a type it counts in bytes, as with `void`, and takes any array."""

    role: ClassVar[str]

    def __init__(self, dtype: DTypeLike | None = None) -> None:
        self.dtype = None if dtype is None else element_type(dtype)


class In(_View):
    """The task reads it."""

    role = "in"


class Out(_View):
    """The task writes it."""

    role = "out"


class InOut(_View):
    """The task reads and writes it."""

    role = "in_out"


class Streamed(_View):
    """A streaming task's `load` reads it, after whatever wrote it."""

    role = "streamed"


class Constant(_View):
    """Like Streamed, but nothing that is queued or running writes it."""

    role = "constant"


class TileCount(_View):
    """The task reads this uint32, and has as many tiles as it says."""

    role = "tile_count"

    def __init__(self) -> None:
        super().__init__(np.uint32)


class Handed(_View):
    """Like In. Given as `(array, True)`, it is polled: on the GPU the task may start before it is written."""

    role = "handed"


class Pointer(_View):
    """A plain pointer. It takes an array and orders nothing; functions of the type see its address."""

    role = "pointer"


# A number, a view, a nested struct, or an array such as `[In(np.float32)] * 3`.
Field: TypeAlias = "DTypeLike | _View | Mapping[str, Field] | list[Field]"


@dataclass(frozen=True)
class _Leaf:
    name: str
    offset: int
    role: str
    dtype: np.dtype[Any] | None
    packer: struct.Struct


def _members(field: Any, name: str) -> list[tuple[Any, Field, str]] | None:
    """The key, declaration and full name of each member; None if the field has none."""
    if isinstance(field, Mapping):
        return [(key, inner, f"{name}.{key}" if name else str(key)) for key, inner in field.items()]
    if isinstance(field, list):
        return [(index, inner, f"{name}[{index}]") for index, inner in enumerate(field)]
    return None


def _place(field: Any, name: str, depth: int = 0) -> tuple[list[_Leaf], int, int]:
    """The leaves with their offsets inside the field, its size and its alignment."""
    members = _members(field, name)
    if isinstance(field, _View):
        packer = struct.Struct("Q" if field.role == "pointer" else "QQ")
        return [_Leaf(name, 0, field.role, field.dtype, packer)], packer.size, 8
    if members is None:
        dtype = element_type(field)
        if field is None or dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise InvalidArgument(f"`{name}` must be a type of number, a view, a dict or a list, not {field!r}.")
        return [_Leaf(name, 0, "value", dtype, struct.Struct(dtype.char))], dtype.itemsize, dtype.itemsize
    if depth == MAX_NESTING:
        raise InvalidArgument(f"`{name}` nests deeper than {MAX_NESTING}.")
    leaves: list[_Leaf] = []
    end, alignment = 0, 1
    for _, inner, inner_name in members:
        inner_leaves, size, aligned_to = _place(inner, inner_name, depth + 1)
        start = end + -end % aligned_to
        leaves += [_Leaf(x.name, start + x.offset, x.role, x.dtype, x.packer) for x in inner_leaves]
        end, alignment = start + size, max(alignment, aligned_to)
    return leaves, max(end + -end % alignment, 1), alignment


def _flatten(field: Field, value: Any, name: str) -> Iterator[Any]:
    members = _members(field, name)
    if members is None:
        yield value
        return
    keys = [key for key, _, _ in members]
    if isinstance(field, Mapping):
        if not isinstance(value, Mapping) or value.keys() != field.keys():
            given = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise TypeError(f"{f'`{name}`' if name else 'The task'} takes the arguments {keys}, not {given}.")
    elif not isinstance(value, Sequence | np.ndarray) or len(value) != len(keys):
        raise InvalidArgument(f"`{name}` takes a list of {len(keys)}.")
    for key, inner, inner_name in members:
        yield from _flatten(inner, value[key], inner_name)


def _view_words(leaf: _Leaf, value: Any, uses: Uses) -> list[int]:
    is_pair = leaf.role == "handed" and isinstance(value, tuple) and len(value) == 2
    array, polled = value if is_pair else (value, False)
    writes = leaf.role in ("out", "in_out", "pointer")
    buffer = uses.take(leaf.name, array, writes, "" if leaf.dtype is None else leaf.dtype, 1)
    if leaf.role == "pointer":
        return [buffer.address]
    return [buffer.address, buffer.nbytes + (_native.POLLED_BIT if polled else 0)]


def _nest(field: Any, values: Iterator[Any]) -> Any:
    if isinstance(field, Mapping):
        return SimpleNamespace(**{key: _nest(inner, values) for key, inner in field.items()})
    return [_nest(inner, values) for inner in field] if isinstance(field, list) else next(values)


class Layout:
    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._fields = dict(fields)
        self._leaves, self._bytes, self._alignment = _place(self._fields, "")

    def description(self) -> dict[str, Any]:
        """As the extension takes it."""
        fields = [
            {"name": leaf.name, "offset": leaf.offset, "role": leaf.role}
            | {"element_bytes": 1 if leaf.dtype is None else leaf.dtype.itemsize}
            | {"floating": leaf.dtype is not None and leaf.dtype.kind == "f"}
            for leaf in self._leaves
        ]
        return {"fields": fields, "bytes": self._bytes, "alignment": self._alignment}

    def pack(self, arguments: Mapping[str, Any], uses: Uses) -> bytes:
        packed = bytearray(self._bytes)
        for leaf, value in zip(self._leaves, _flatten(self._fields, arguments, ""), strict=True):
            if leaf.role == "value":
                try:
                    leaf.packer.pack_into(packed, leaf.offset, value)
                except (struct.error, OverflowError, TypeError) as error:
                    raise InvalidArgument(
                        f"`{leaf.name}` is of the type {leaf.dtype}, and {value!r} is not."
                    ) from error
            elif value is not None:
                leaf.packer.pack_into(packed, leaf.offset, *_view_words(leaf, value, uses))
        return bytes(packed)

    def unpack(self, packed: bytes, device: tuple[int, int], show: Callable[[Buffer], object]) -> Any:
        """A namespace of the arguments, with each view as `show` gives it."""

        def value_of(leaf: _Leaf) -> object:
            words = leaf.packer.unpack_from(packed, leaf.offset)
            if len(words) == 1:
                return words[0]
            dtype = np.dtype(np.uint8) if leaf.dtype is None else leaf.dtype
            span = words[0], words[1] % _native.POLLED_BIT
            return show(borrowed(span, dtype, device, writable=leaf.role in ("out", "in_out")))

        return _nest(self._fields, map(value_of, self._leaves))
