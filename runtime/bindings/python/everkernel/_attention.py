"""Paged attention as tasks. <everkernel/attention.hpp> explains each field."""

from typing import Literal, TypeAlias

from typing_extensions import Required, TypedDict, Unpack

from everkernel import _native
from everkernel._buffer import Array
from everkernel._tasks import Task
from everkernel._uses import Uses

KvType: TypeAlias = Literal["same", "bf16", "fp16", "fp8", "int8"]


class AttentionShape(TypedDict, total=False):
    heads: Required[int]
    kv_heads: Required[int]
    head_dim: Required[int]
    type: Literal["bf16", "fp16"]
    page_tokens: int
    kv_type: KvType


class Attention(TypedDict, total=False):
    """`sequences` is int32 of the shape [rows][2]: each row's position, and its first entry in `page_table`."""

    shape: Required[AttentionShape]
    rows: Required[int]
    qkv: Required[Array]
    sequences: Required[Array]
    page_table: Required[Array]
    cache: Required[Array]
    output: Required[Array]
    scratch: Required[Array]
    rope_frequencies: Array | None
    scale: float
    window: int
    soft_cap: float
    sinks: Array | None
    qk_norm: Array | None
    norm_epsilon: float
    tree_mask: Array | None
    separate_rows: bool
    both_ways: bool


def page_bytes(shape: AttentionShape) -> int:
    return _native.page_bytes(shape)


def attention_scratch_bytes(shape: AttentionShape, rows: int) -> int:
    return _native.attention_scratch_bytes(shape, rows)


def attention(**description: Unpack[Attention]) -> list[Task]:
    """The tasks to run in this order."""
    uses = Uses()
    return [Task(task, uses) for task in _native.attention(description, uses)]
