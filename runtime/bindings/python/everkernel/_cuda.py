"""What other Python packages have of CUDA: NVIDIA's wheels, which stand in for a toolkit, and streams."""

import sys
from pathlib import Path
from typing import Any, TypeAlias

from everkernel._errors import InvalidArgument

# A stream of PyTorch, CuPy or cuda.core, or a cudaStream_t as an integer.
Stream: TypeAlias = Any


def wheel_folders() -> list[Path]:
    """Every `nvidia` folder on the path. The library judges what they hold."""
    return [folder for entry in sys.path if (folder := Path(entry, "nvidia").absolute()).is_dir()]


def stream_handle(stream: Stream) -> int:
    if isinstance(stream, int):
        return stream
    for name in "cuda_stream", "ptr":
        if isinstance(handle := getattr(stream, name, None), int):
            return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InvalidArgument(f"{stream!r} is no CUDA stream. Give one of PyTorch or CuPy, or its handle as an integer.")
