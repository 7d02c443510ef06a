"""Sampling as a task. See docs/sampling.md, and <everkernel/sampling_row.hpp> for the fields of the two records."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Required, TypedDict, Unpack

from everkernel import _native
from everkernel._buffer import Array
from everkernel._tasks import Task
from everkernel._uses import Uses


def _record(*groups: tuple[str, Any]) -> np.dtype[Any]:
    return np.dtype([(name, kind) for names, kind in groups for name in names.split()], align=True)


SAMPLING_ROW = _record(
    ("temperature", "f4"),
    ("top_k", "i4"),
    ("top_p min_p repetition_penalty presence_penalty frequency_penalty", "f4"),
    ("position", "i4"),
    ("seed", "u8"),
    ("forced_token top_count slot", "i4"),
    ("use_counts use_bias use_mask log_probability skip", "?"),
)
SAMPLING_RESULT = _record(
    ("token", "i4"),
    ("log_probability", "f4"),
    ("error", "u4"),
    ("top_count", "i4"),
    ("top", (_record(("token", "i4"), ("log_probability", "f4")), 20)),
)


class Sampling(TypedDict, total=False):
    """`requests` holds a SAMPLING_ROW for each row, and `results` a SAMPLING_RESULT."""

    rows: Required[int]
    vocabulary: Required[int]
    logits: Required[Array]
    requests: Required[Array]
    results: Required[Array]
    scratch: Required[Array]
    counts: Array | None
    bias: Array | None
    masks: Array | None
    results_copy: Array | None


def sampling_rows(rows: int, vocabulary: int, **fields: ArrayLike | None) -> NDArray[Any]:
    """Checked records of SAMPLING_ROW on the host. Give a field one value, or one for each row."""
    records = np.zeros(rows, SAMPLING_ROW)
    records[["temperature", "top_p", "repetition_penalty", "forced_token"]] = 1, 1, 1, -1
    for name, value in fields.items():
        if name not in (SAMPLING_ROW.names or ()):
            raise TypeError(f"There is no '{name}' in a sampling row, only {SAMPLING_ROW.names}.")
        if value is not None:
            records[name] = value
    for record in records:
        _native.validate_sampling_row(record.tobytes(), vocabulary)
    return records


def sampling_scratch_bytes() -> int:
    return _native.sampling_scratch_bytes()


def sample(**description: Unpack[Sampling]) -> Task:
    uses = Uses()
    return Task(_native.sample(description, uses), uses)
