"""The public names."""

from importlib import metadata

import everkernel.family as family
from everkernel._attention import Attention, AttentionShape, attention, attention_scratch_bytes, page_bytes
from everkernel._buffer import Array, Buffer, bfloat16
from everkernel._decoder import LOGITS_ROW, Decoder, DecoderOptions, DecoderStatistics, StepLogits
from everkernel._errors import CheckpointError, CompileError, DeviceError, Error, InvalidArgument, OutOfMemory, Timeout
from everkernel._gemm import Gemm, PackedMatrix, gemm, gemm_scratch_bytes, pack, packed_bytes
from everkernel._layout import Constant, Handed, In, InOut, Out, Pointer, Streamed, TileCount
from everkernel._model import CacheFormat, CheckpointFiles, ForwardStep, LoadOptions, Model, ModelInfo
from everkernel._primitives import (
    PRIMITIVE_SCRATCH_BYTES,
    Functor,
    copy,
    exclusive_scan,
    fill,
    histogram,
    inclusive_scan,
    partition,
    reduce,
    run_lengths,
    select,
    top_k,
    unique,
)
from everkernel._reports import DeviceInfo, KernelReport, RuntimeOptions, Statistics, TaskTimes, Trace
from everkernel._request import Finish, Input, Request, RequestOptions, Token, Turn, TurnStatistics
from everkernel._runtime import Program, Runtime, Ticket
from everkernel._sampling import SAMPLING_RESULT, SAMPLING_ROW, Sampling, sample, sampling_rows, sampling_scratch_bytes
from everkernel._sort import SortOptions, argsort, sort_keys, sort_pairs, sort_scratch_bytes
from everkernel._tasks import Graph, Task, TaskId, TaskType, Tile

__version__ = metadata.version("everkernel")

__all__ = [
    "LOGITS_ROW",
    "PRIMITIVE_SCRATCH_BYTES",
    "SAMPLING_RESULT",
    "SAMPLING_ROW",
    "Array",
    "Attention",
    "AttentionShape",
    "Buffer",
    "CacheFormat",
    "CheckpointError",
    "CheckpointFiles",
    "CompileError",
    "Constant",
    "Decoder",
    "DecoderOptions",
    "DecoderStatistics",
    "DeviceError",
    "DeviceInfo",
    "Error",
    "Finish",
    "ForwardStep",
    "Functor",
    "Gemm",
    "Graph",
    "Handed",
    "In",
    "InOut",
    "Input",
    "InvalidArgument",
    "KernelReport",
    "LoadOptions",
    "Model",
    "ModelInfo",
    "Out",
    "OutOfMemory",
    "PackedMatrix",
    "Pointer",
    "Program",
    "Request",
    "RequestOptions",
    "Runtime",
    "RuntimeOptions",
    "Sampling",
    "SortOptions",
    "Statistics",
    "StepLogits",
    "Streamed",
    "Task",
    "TaskId",
    "TaskTimes",
    "TaskType",
    "Ticket",
    "Tile",
    "TileCount",
    "Timeout",
    "Token",
    "Trace",
    "Turn",
    "TurnStatistics",
    "argsort",
    "attention",
    "attention_scratch_bytes",
    "bfloat16",
    "copy",
    "exclusive_scan",
    "family",
    "fill",
    "gemm",
    "gemm_scratch_bytes",
    "histogram",
    "inclusive_scan",
    "pack",
    "packed_bytes",
    "page_bytes",
    "partition",
    "reduce",
    "run_lengths",
    "sample",
    "sampling_rows",
    "sampling_scratch_bytes",
    "select",
    "sort_keys",
    "sort_pairs",
    "sort_scratch_bytes",
    "top_k",
    "unique",
]
