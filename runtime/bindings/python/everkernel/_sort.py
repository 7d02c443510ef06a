"""Stable radix sort as a task. See docs/sort.md."""

from typing import Any, TypedDict

import numpy as np
from numpy.typing import DTypeLike
from typing_extensions import Unpack

from everkernel import _native
from everkernel._buffer import Array, Buffer, as_buffer, bfloat16, element_type, type_name
from everkernel._errors import InvalidArgument
from everkernel._tasks import Task
from everkernel._uses import Uses


class SortOptions(TypedDict, total=False):
    """`count` and `segment_offsets` hold integers of 4 or 8 bytes, which the task reads when it runs."""

    count: Array | None
    descending: bool
    begin_bit: int
    end_bit: int | None
    segment_offsets: Array | None
    bad_offsets: Array | None


def _key_kind(dtype: np.dtype[Any]) -> str:
    kind = "f" if dtype == bfloat16 else dtype.kind.replace("b", "u")
    if kind not in "uif" or dtype.itemsize > 8:
        raise InvalidArgument(f"A key is an integer or a float of up to 8 bytes, not {type_name(dtype)}.")
    return kind


def _value_bytes(dtype: np.dtype[Any]) -> int:
    if dtype.itemsize not in (4, 8):
        raise InvalidArgument(f"A value has 4 or 8 bytes, and {type_name(dtype)} has {dtype.itemsize}.")
    return dtype.itemsize


def _both(name: str, given: Array, output: Array | None) -> tuple[Buffer, Buffer]:
    source = as_buffer(f"`{name}`", given)
    target = source if output is None else as_buffer(f"`sorted_{name}`", output)
    if target.dtype != source.dtype:
        raise InvalidArgument(f"`{name}` holds {type_name(source.dtype)}, but its output {type_name(target.dtype)}.")
    if not target.writable:
        raise InvalidArgument(f"The sorted {name} are written, but the array is read-only.")
    return source, target


def _sort(keys: Array, sorted_keys: Array | None, scratch: Array, options: SortOptions, **values: object) -> Task:
    source, target = _both("keys", keys, sorted_keys)
    request = {"kind": _key_kind(source.dtype), "key_bytes": source.dtype.itemsize, "keys_in": source}
    uses = Uses()
    return Task(_native.sort({**request, "keys_out": target, **values}, scratch, options, uses), uses)


def sort_scratch_bytes(count: int, key: DTypeLike, value: DTypeLike | None = None) -> int:
    """For up to `count` items of these types. For an argsort, `value` is the index type."""
    value_bytes = 0 if value is None else _value_bytes(element_type(value))
    return _native.sort_scratch_bytes(count, element_type(key).itemsize, value_bytes)


def sort_keys(keys: Array, *, scratch: Array, sorted_keys: Array | None = None, **options: Unpack[SortOptions]) -> Task:
    """Sorts in place, or into `sorted_keys`."""
    return _sort(keys, sorted_keys, scratch, options)


def sort_pairs(
    keys: Array,
    values: Array,
    *,
    scratch: Array,
    sorted_keys: Array | None = None,
    sorted_values: Array | None = None,
    **options: Unpack[SortOptions],
) -> Task:
    """Sorts in place, or into `sorted_keys` and `sorted_values`."""
    source, target = _both("values", values, sorted_values)
    size = _value_bytes(source.dtype)
    return _sort(keys, sorted_keys, scratch, options, value_bytes=size, values_in=source, values_out=target)


def argsort(keys: Array, sorted_keys: Array, indices: Array, *, scratch: Array, **options: Unpack[SortOptions]) -> Task:
    """Sorts the keys, and gives each its former position. `sorted_keys` may be `keys`."""
    target = as_buffer("`indices`", indices)
    if target.dtype.kind not in "iu":
        raise InvalidArgument(f"`indices` must hold integers, not {type_name(target.dtype)}.")
    size, greatest = _value_bytes(target.dtype), int(np.iinfo(target.dtype).max)
    return _sort(keys, sorted_keys, scratch, options, value_bytes=size, values_out=target, greatest_index=greatest)
