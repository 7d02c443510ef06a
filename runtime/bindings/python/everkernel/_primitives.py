"""Fill, copy, reduce, scan, select, partition, unique, run lengths, histogram and top-k. See docs/primitives.md.

Every `count` is an array of one integer, which the task reads when it runs.
"""

import struct
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from everkernel import _native
from everkernel._buffer import Array, as_buffer, bfloat16, type_name
from everkernel._errors import InvalidArgument
from everkernel._tasks import PathLike, Task, require_type
from everkernel._uses import Uses

PRIMITIVE_SCRATCH_BYTES: int = _native.PRIMITIVE_SCRATCH_BYTES

_KINDS = {"u": "unsigned", "b": "unsigned", "i": "signed", "f": "float"}
_OPERATORS = {"sum": "usual", "min": "minimum", "max": "maximum"}


@dataclass(frozen=True)
class Functor:
    """An operator, a predicate or a rule for bins: the struct `name`, which `source` or `file` declares.

    `members` is a NumPy scalar or array with the bytes of the struct's members. `cpu` stands in for it on the CPU
    executor; it gets the operands as NumPy scalars, and then `members` if there are any. An operator needs an
    `identity`, which changes no sum.
    """

    name: str
    _: KW_ONLY
    source: str | None = None
    file: PathLike | None = None
    members: np.generic | np.ndarray[Any, Any] | None = None
    identity: Any = None
    cpu: Callable[..., Any] | None = None


Operator: TypeAlias = Literal["sum", "min", "max"] | Functor


def _element(dtype: np.dtype[Any]) -> dict[str, object]:
    kind = "bf16" if dtype == bfloat16 else _KINDS.get(dtype.kind, "other")
    # NumPy does not know how the device aligns a struct, so this is the most that its size allows.
    return {"kind": kind, "bytes": dtype.itemsize, "alignment": min(dtype.itemsize & -dtype.itemsize, 16)}


def _item_bytes(name: str, value: Any, dtype: np.dtype[Any]) -> bytes:
    try:
        if dtype == bfloat16 and not isinstance(value, np.void):
            bits = int(np.array(value, np.float32).view(np.uint32))
            return struct.pack("H", 0x7FFF if np.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        item = np.array(value, dtype)
        if value is not None and item.shape == () and (dtype.kind not in "iub" or item.item() == value):
            return item.tobytes()
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidArgument(f"{name} must be one value of the type {type_name(dtype)}, not {value!r}.")


class _Request:
    """Gathers what the extension needs for one task."""

    def __init__(self, primitive: str, count: Array | None, scratch: Array | None = None) -> None:
        self.fields: dict[str, Any] = {"primitive": primitive}
        self._uses = Uses()
        self._types: dict[str, np.dtype[Any]] = {}
        self.optional("count", "count", count, writes=False)
        self.optional("scratch", "scratch", scratch)

    def array(self, role: str, name: str, array: Array, writes: bool = True) -> np.dtype[Any]:
        buffer = self._uses.take(name, as_buffer(f"`{name}`", array), writes, "", 1)
        self.fields[role] = buffer.address, buffer.nbytes, _element(buffer.dtype)
        self._types[role] = buffer.dtype
        return buffer.dtype

    def optional(self, role: str, name: str, array: Array | None, writes: bool = True) -> None:
        if array is not None:
            self.array(role, name, array, writes)

    def functor(self, name: str, functor: Functor | None, role: str, pack: Callable[[Any], bytes]) -> None:
        """Its operands have the type of the array in `role`, and `pack` gives the bytes of what its `cpu` returns."""
        if functor is None:
            return
        require_type(name, functor, Functor)
        members, cpu, dtype = functor.members, functor.cpu, self._types[role]
        if members is not None:
            require_type("members", members, np.generic, np.ndarray)
        code = {"name": functor.name, "source": functor.source, "file": functor.file}
        self.fields |= {"functor": "users", "code": code, "members": b"\0" if members is None else members.tobytes()}
        if cpu is None:
            return
        layout = None if members is None else (members.shape, members.dtype)

        def on_cpu(member_bytes: bytes, a: bytes, b: bytes) -> bytes:
            more = [] if layout is None else [np.ndarray(*layout, member_bytes)[()]]
            return pack(cpu(*np.frombuffer(a + b, dtype), *more))

        self.fields |= {"cpu": on_cpu, "cpu_name": f"{id(cpu)} {dtype} {layout}", "operand_bytes": dtype.itemsize}

    def task(self) -> Task:
        return Task(_native.primitive(self.fields), self._uses)


def _truth(answer: Any) -> bytes:
    return struct.pack("q", bool(answer))


def fill(items: Array, value: Any, *, count: Array | None = None) -> Task:
    request = _Request("fill", count)
    request.fields["value"] = _item_bytes("`value`", value, request.array("output", "items", items))
    return request.task()


def copy(items: Array, copies: Array, *, count: Array | None = None) -> Task:
    request = _Request("copy", count)
    request.array("items", "items", items, writes=False)
    request.array("output", "copies", copies)
    return request.task()


def _sums(request: _Request, items: Array, name: str, output: Array, op: Operator, total: Array | None = None) -> Task:
    request.array("items", "items", items, writes=False)
    dtype = request.array("output", name, output)
    request.optional("summary", "total", total)
    if isinstance(op, Functor):
        request.fields["value"] = _item_bytes("An operator's `identity`", op.identity, dtype)
        request.functor("op", op, "output", lambda result: _item_bytes("The operator's result", result, dtype))
    elif op in _OPERATORS:
        request.fields["functor"] = _OPERATORS[op]
    else:
        raise InvalidArgument(f'`op` must be "sum", "min", "max" or a Functor, not {op!r}.')
    return request.task()


def reduce(items: Array, result: Array, *, scratch: Array, count: Array | None = None, op: Operator = "sum") -> Task:
    """Converts the items to the type of `result`, and combines them in some fixed order."""
    return _sums(_Request("reduce", count, scratch), items, "result", result, op)


def inclusive_scan(
    items: Array,
    sums: Array,
    *,
    scratch: Array,
    count: Array | None = None,
    op: Operator = "sum",
    total: Array | None = None,
) -> Task:
    """`sums[i]` combines the items up to i, in their order. `sums` may be `items`."""
    return _sums(_Request("inclusive_scan", count, scratch), items, "sums", sums, op, total)


def exclusive_scan(
    items: Array,
    sums: Array,
    *,
    scratch: Array,
    count: Array | None = None,
    op: Operator = "sum",
    total: Array | None = None,
) -> Task:
    """`sums[i]` combines the items before i, in their order. `sums` may be `items`."""
    return _sums(_Request("exclusive_scan", count, scratch), items, "sums", sums, op, total)


def _picks(request: _Request, items: Array, picked: Array | None, found: Array | None, positions: Array | None) -> None:
    request.array("items", "items", items, writes=False)
    request.optional("output", "picked", picked)
    request.optional("summary", "found", found)
    request.optional("positions", "positions", positions)


def select(
    items: Array,
    picked: Array | None,
    found: Array,
    *,
    scratch: Array,
    count: Array | None = None,
    keep: Functor | None = None,
    flags: Array | None = None,
    positions: Array | None = None,
) -> Task:
    """Picks the items that `keep` is true of, or whose `flags` are not zero, or else that are not zero."""
    request = _Request("select", count, scratch)
    _picks(request, items, picked, found, positions)
    request.optional("flags", "flags", flags, writes=False)
    request.functor("keep", keep, "items", _truth)
    return request.task()


def partition(
    items: Array,
    picked: Array,
    rejected: Array,
    found: Array,
    *,
    scratch: Array,
    count: Array | None = None,
    keep: Functor | None = None,
    flags: Array | None = None,
    positions: Array | None = None,
) -> Task:
    """The same as `select`, and the other items go to `rejected`."""
    request = _Request("partition", count, scratch)
    _picks(request, items, picked, found, positions)
    request.array("extra", "rejected", rejected)
    request.optional("flags", "flags", flags, writes=False)
    request.functor("keep", keep, "items", _truth)
    return request.task()


def unique(
    items: Array,
    picked: Array | None,
    found: Array,
    *,
    scratch: Array,
    count: Array | None = None,
    equal: Functor | None = None,
    positions: Array | None = None,
) -> Task:
    """Picks the first item of each run of equal neighbours."""
    request = _Request("unique", count, scratch)
    _picks(request, items, picked, found, positions)
    request.functor("equal", equal, "items", _truth)
    return request.task()


def run_lengths(
    items: Array,
    picked: Array | None,
    lengths: Array,
    found: Array,
    *,
    scratch: Array,
    count: Array | None = None,
    equal: Functor | None = None,
    positions: Array | None = None,
) -> Task:
    """The same as `unique`, with each run's length."""
    request = _Request("run_lengths", count, scratch)
    _picks(request, items, picked, found, positions)
    request.array("extra", "lengths", lengths)
    request.functor("equal", equal, "items", _truth)
    return request.task()


def histogram(
    items: Array, counts: Array, *, count: Array | None = None, bin_of: tuple[float, float] | Functor | None = None
) -> Task:
    """An integer is its own bin by default. `(low, high)` divides that range evenly, without `high` itself."""
    request = _Request("histogram", count)
    request.array("items", "items", items, writes=False)
    request.array("output", "counts", counts)
    if isinstance(bin_of, tuple):
        low, high = map(float, bin_of)
        members = struct.pack("ddq", low, high, as_buffer("`counts`", counts).size)
        request.fields |= {"functor": "even_bins", "members": members}
    else:
        request.functor("bin_of", bin_of, "items", lambda index: struct.pack("Q", int(index) % 2**64))
    return request.task()


def top_k(
    items: Array,
    picked: Array,
    *,
    scratch: Array,
    count: Array | None = None,
    smallest: bool = False,
    positions: Array | None = None,
    found: Array | None = None,
) -> Task:
    """Fills `picked` with the greatest items, and of equal ones the first. They keep their order."""
    request = _Request("top_k", count, scratch)
    _picks(request, items, as_buffer("`picked`", picked), found, positions)
    request.fields["smallest"] = smallest
    return request.task()
