"""The argument struct of a task type: how it is declared, where C++ puts its fields, and its bytes."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from everkernel import _native
from everkernel._buffer import CPU, CUDA, Buffer, element_type
from everkernel._device_types import DeviceTypes, Vector, is_member_name, vector_named
from everkernel._errors import InvalidArgument
from everkernel._uses import Uses

MAX_NESTING = 16


class _View:
    """Without a type it counts in bytes, as with `void`, and takes any array.

    The type is NumPy's, or the name of one of CUDA's vectors: an (n, 4) array of floats is a view of "float4".
    """

    role: ClassVar[str]
    template: ClassVar[str]  # Its type in device source.

    def __init__(self, dtype: DTypeLike | None = None) -> None:
        self.vector = vector_named(dtype)
        self.dtype = self.vector.dtype if self.vector else None if dtype is None else element_type(dtype)


class In(_View):
    """The task reads it."""

    role = "in"
    template = "everkernel::In<{}>"


class Out(_View):
    """The task writes it."""

    role = "out"
    template = "everkernel::Out<{}>"


class InOut(_View):
    """The task reads and writes it."""

    role = "in_out"
    template = "everkernel::InOut<{}>"


class Streamed(_View):
    """A streaming task's `load` reads it, after whatever wrote it."""

    role = "streamed"
    template = "everkernel::Streamed<{}>"


class Constant(_View):
    """Like Streamed, but nothing that is queued or running writes it."""

    role = "constant"
    template = "everkernel::Constant<{}>"


class TileCount(_View):
    """The task reads this uint32, and has as many tiles as it says."""

    role = "tile_count"
    template = "everkernel::TileCount"

    def __init__(self) -> None:
        super().__init__(np.uint32)


class Handed(_View):
    """Like In. Given as `(array, True)`, it is polled: on the GPU the task may start before it is written."""

    role = "handed"
    template = "everkernel::Handed<{}>"


class Pointer(_View):
    """A plain pointer. It takes an array and orders nothing; functions of the type see its address."""

    role = "pointer"
    template = "{}*"


# A number, a vector, a view, a nested struct, or an array such as `[In(np.float32)] * 3`.
Field: TypeAlias = "DTypeLike | _View | Mapping[str, Field] | list[Field]"
# What the functions of a type see of a view.
Show: TypeAlias = Callable[[Buffer], object]
_PACK_ERRORS = (struct.error, OverflowError, TypeError)


class _Member(ABC):
    """A field in its place: the bytes from `offset` to `end` of the whole struct."""

    name: str
    offset: int
    end: int

    @abstractmethod
    def pack(self, packed: bytearray, value: Any, uses: Uses) -> None: ...

    @abstractmethod
    def unpack(self, packed: bytes, device: tuple[int, int], show: Show) -> object: ...

    @abstractmethod
    def leaves(self) -> list[dict[str, Any]]:
        """Its numbers and views, as the extension takes them."""

    @abstractmethod
    def declaration(self, declarator: str, types: DeviceTypes) -> str:
        """As in `float taps[3]`."""


class _NumberMember(_Member):
    def __init__(self, dtype: np.dtype[Any], name: str, offset: int) -> None:
        self.name, self.offset, self.end = name, offset, offset + dtype.itemsize
        self.dtype = dtype
        self._packer = struct.Struct(dtype.char)

    def pack(self, packed: bytearray, value: Any, uses: Uses) -> None:
        try:
            self._packer.pack_into(packed, self.offset, value)
        except _PACK_ERRORS as error:
            raise InvalidArgument(f"`{self.name}` is of the type {self.dtype}, and {value!r} is not.") from error

    def unpack(self, packed: bytes, device: tuple[int, int], show: Show) -> object:
        return self._packer.unpack_from(packed, self.offset)[0]

    def leaves(self) -> list[dict[str, Any]]:
        element = {"element_bytes": self.dtype.itemsize, "floating": self.dtype.kind == "f"}
        return [{"name": self.name, "offset": self.offset, "role": "value", **element}]

    def declaration(self, declarator: str, types: DeviceTypes) -> str:
        return f"{types.name(self.dtype)} {declarator}"


class _ViewMember(_Member):
    def __init__(self, view: _View, name: str, offset: int) -> None:
        self._packer = struct.Struct("Q" if view.role == "pointer" else "QQ")
        self.name, self.offset, self.end = name, offset, offset + self._packer.size
        self._view = view
        self._element: np.dtype[Any] | str = "" if view.dtype is None else view.dtype
        self._writes = view.role in ("out", "in_out", "pointer")

    def pack(self, packed: bytearray, value: Any, uses: Uses) -> None:
        if value is None:
            packed[self.offset : self.end] = bytes(self._packer.size)
            return
        role, vector, polled = self._view.role, self._view.vector, False
        if role == "handed" and isinstance(value, tuple) and len(value) == 2:
            value, polled = value
        buffer = uses.take(self.name, value, self._writes, self._element, 1)
        if vector is not None:
            self._require_vectors(buffer, vector)
        if role == "pointer":
            self._packer.pack_into(packed, self.offset, buffer.address)
        else:
            size = buffer.nbytes + (_native.POLLED_BIT if polled else 0)
            self._packer.pack_into(packed, self.offset, buffer.address, size)

    def _require_vectors(self, buffer: Buffer, vector: Vector) -> None:
        shape, length = buffer.shape, vector.length
        if shape[-1] != length if len(shape) > 1 else buffer.size % length != 0:
            raise InvalidArgument(
                f"`{self.name}` holds {vector.name}, so its shape must be (..., {length}), or flat and a multiple of "
                f"{length}, not {shape}."
            )
        if buffer.address % vector.alignment != 0 and buffer.size > 0:
            raise InvalidArgument(
                f"`{self.name}` holds {vector.name}, so it must be aligned to {vector.alignment} bytes."
            )

    def unpack(self, packed: bytes, device: tuple[int, int], show: Show) -> object:
        words = self._packer.unpack_from(packed, self.offset)
        if self._view.role == "pointer":
            return words[0]
        dtype = np.dtype(np.uint8) if self._view.dtype is None else self._view.dtype
        count = words[1] % _native.POLLED_BIT // dtype.itemsize
        vector = self._view.vector
        shape = (count,) if vector is None else (count // vector.length, vector.length)
        return show(Buffer(words[0], shape, dtype, self._writes, device))

    def leaves(self) -> list[dict[str, Any]]:
        dtype, vector = self._view.dtype, self._view.vector
        if vector is not None:
            size, floating, alignment = vector.dtype.itemsize * vector.length, False, vector.alignment
        elif dtype is not None:
            # The source may have its own struct for a structured type, whose alignment only the compiler knows.
            size, floating, alignment = dtype.itemsize, dtype.kind == "f", dtype.alignment * (dtype.kind in "biuf")
        else:
            size, floating, alignment = 1, False, 1
        element = {"element_bytes": size, "floating": floating, "element_alignment": alignment}
        return [{"name": self.name, "offset": self.offset, "role": self._view.role, **element}]

    def declaration(self, declarator: str, types: DeviceTypes) -> str:
        view = self._view
        element = view.vector.name if view.vector else "void" if view.dtype is None else types.name(view.dtype)
        return f"{view.template.format(element)} {declarator}"


class _ArrayMember(_Member):
    def __init__(self, elements: list[_Member], name: str, offset: int) -> None:
        self.name, self.offset, self.end = name, offset, elements[-1].end if elements else offset + 1
        self._elements = elements
        codes = [each.dtype.char if isinstance(each, _NumberMember) else "" for each in elements]
        self._packer = struct.Struct(f"{len(codes)}{codes[0]}") if len(set(codes)) == 1 and codes[0] else None

    def pack(self, packed: bytearray, value: Any, uses: Uses) -> None:
        numbers = value.tolist() if type(value) is np.ndarray and self._packer is not None else value
        if self._packer is not None and type(numbers) in (list, tuple):
            try:
                return self._packer.pack_into(packed, self.offset, *numbers)
            except _PACK_ERRORS:
                pass  # One by one, they tell what is wrong.
        is_list = value.ndim > 0 if isinstance(value, np.ndarray) else isinstance(value, Sequence)
        if not is_list or len(value) != len(self._elements):
            raise InvalidArgument(f"`{self.name}` takes a list of {len(self._elements)}.")
        for element, each in zip(self._elements, value, strict=True):
            element.pack(packed, each, uses)

    def unpack(self, packed: bytes, device: tuple[int, int], show: Show) -> object:
        return [element.unpack(packed, device, show) for element in self._elements]

    def leaves(self) -> list[dict[str, Any]]:
        return [leaf for element in self._elements for leaf in element.leaves()]

    def declaration(self, declarator: str, types: DeviceTypes) -> str:
        if not self._elements:
            return f"struct {{}} {declarator}"
        return self._elements[0].declaration(f"{declarator}[{len(self._elements)}]", types)


class _VectorMember(_ArrayMember):
    def __init__(self, vector: Vector, name: str, offset: int) -> None:
        dtype = vector.dtype
        axes = enumerate("xyzw"[: vector.length])
        parts: list[_Member] = [_NumberMember(dtype, f"{name}.{axis}", offset + i * dtype.itemsize) for i, axis in axes]
        super().__init__(parts, name, offset)
        self._vector = vector

    def declaration(self, declarator: str, types: DeviceTypes) -> str:
        return f"{self._vector.name} {declarator}"


class _StructMember(_Member):
    def __init__(self, fields: Mapping[str, Field], name: str, offset: int, alignment: int) -> None:
        names = [f"{name}.{key}" if name else str(key) for key in fields]
        for key, path in zip(fields, names, strict=True):
            if not is_member_name(str(key)):
                raise InvalidArgument(f'"{path}" cannot be the name of an argument, since C++ would not take it.')
        members = _place_in_turn(fields.values(), names, offset)
        end = members[-1].end if members else offset + 1
        self.name, self.offset, self.end = name, offset, end + -end % alignment
        self.members = dict(zip(fields, members, strict=True))

    def pack(self, packed: bytearray, value: Any, uses: Uses) -> None:
        if not isinstance(value, Mapping) or value.keys() != self.members.keys():
            raise self.wrong_keys(list(value) if isinstance(value, Mapping) else type(value).__name__)
        for key, member in self.members.items():
            member.pack(packed, value[key], uses)

    def wrong_keys(self, given: object) -> TypeError:
        whose = f"`{self.name}`" if self.name else "The task"
        return TypeError(f"{whose} takes the arguments {list(self.members)}, not {given}.")

    def unpack(self, packed: bytes, device: tuple[int, int], show: Show) -> object:
        return SimpleNamespace(**{key: member.unpack(packed, device, show) for key, member in self.members.items()})

    def leaves(self) -> list[dict[str, Any]]:
        return [leaf for member in self.members.values() for leaf in member.leaves()]

    def declaration(self, declarator: str, types: DeviceTypes) -> str:
        return f"struct {self.body(types)} {declarator}"

    def body(self, types: DeviceTypes) -> str:
        return "{ " + "".join(f"{member.declaration(key, types)}; " for key, member in self.members.items()) + "}"


def _alignment_of(field: Any, name: str, depth: int = 0) -> int:
    """It also refuses what is no field."""
    if isinstance(field, _View):
        return 8
    if vector := vector_named(field):
        return vector.alignment
    if not isinstance(field, Mapping | list):
        dtype = element_type(field)
        if field is None or dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise InvalidArgument(f"`{name}` must be a type of number, a view, a dict or a list, not {field!r}.")
        return dtype.itemsize
    if depth == MAX_NESTING:
        raise InvalidArgument(f"`{name}` nests deeper than {MAX_NESTING}.")
    if isinstance(field, list):
        inner = {f"{name}[{index}]": each for index, each in enumerate(field)}
    else:
        inner = {f"{name}.{key}" if name else str(key): each for key, each in field.items()}
    return max((_alignment_of(each, path, depth + 1) for path, each in inner.items()), default=1)


def _place(field: Any, name: str, first_free: int) -> _Member:
    alignment = _alignment_of(field, name)
    offset = first_free + -first_free % alignment
    if isinstance(field, _View):
        return _ViewMember(field, name, offset)
    if isinstance(field, Mapping):
        return _StructMember(field, name, offset, alignment)
    if isinstance(field, list):
        names = [f"{name}[{index}]" for index in range(len(field))]
        return _ArrayMember(_place_in_turn(field, names, offset), name, offset)
    vector = vector_named(field)
    return _NumberMember(element_type(field), name, offset) if vector is None else _VectorMember(vector, name, offset)


def _place_in_turn(fields: Iterable[Field], names: list[str], offset: int) -> list[_Member]:
    members: list[_Member] = []
    for field, name in zip(fields, names, strict=True):
        members.append(_place(field, name, members[-1].end if members else offset))
    return members


class _LazyArguments:
    """Unpacks only what is asked for, since `tiles` is called at every submit."""

    def __init__(self, members: Mapping[str, _Member], packed: bytes) -> None:
        self.__members = members
        self.__packed = packed

    def __getattr__(self, name: str) -> object:
        if name not in self.__members:
            raise AttributeError(f"The task has the arguments {list(self.__members)}, and no `{name}`.")
        return self.__members[name].unpack(self.__packed, (CUDA, 0), lambda view: view)


class Layout:
    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._fields = dict(fields)
        self._alignment = _alignment_of(self._fields, "")
        self._struct = _StructMember(self._fields, "", 0, self._alignment)
        # The names under which each argument's arrays are in a task's Uses.
        self._views = {
            key: {leaf["name"] for leaf in member.leaves() if leaf["role"] != "value"}
            for key, member in self._struct.members.items()
        }

    def description(self) -> dict[str, Any]:
        """As the extension takes it."""
        types = DeviceTypes()
        body = self._struct.body(types)
        return {
            "fields": self._struct.leaves(),
            "bytes": self._struct.end,
            "alignment": self._alignment,
            "declaration": f"{types.declarations}struct Arguments {body};",
        }

    def pack(self, arguments: Mapping[str, Any], uses: Uses) -> bytes:
        packed = bytearray(self._struct.end)
        self._struct.pack(packed, arguments, uses)
        return bytes(packed)

    def repack(self, before: bytes, uses: Uses, arguments: Mapping[str, Any]) -> tuple[bytes, Uses]:
        """The same with other values for some arguments. What it is given stays as it is."""
        packed = bytearray(before)
        for key, value in arguments.items():
            member = self._struct.members.get(key)
            if member is None:
                raise self._struct.wrong_keys([key])
            if views := self._views[key]:
                uses = uses.without(views)
            member.pack(packed, value, uses)
        return bytes(packed), uses

    def for_cpu(self, packed: bytes) -> Any:
        """A namespace of the arguments, with each view as a NumPy array."""
        return self._struct.unpack(packed, (CPU, 0), Buffer.numpy)

    def for_tiles(self, packed: bytes) -> Any:
        """The same with each view as a Buffer that the host cannot read."""
        return _LazyArguments(self._struct.members, packed)
