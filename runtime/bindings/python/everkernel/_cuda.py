"""Finds NVIDIA's wheels, which stand in for a CUDA toolkit."""

import sys
from pathlib import Path

_NEEDED = ["*/lib/libnvrtc.so.*", "*/include/cooperative_groups.h", "*/include/**/cuda/atomic"]


def wheels_folder() -> Path | None:
    """The first `nvidia` folder that has both NVRTC and its headers. PyTorch brings only a part of them."""
    for entry in sys.path:
        folder = Path(entry, "nvidia")
        if all(any(folder.glob(file)) for file in _NEEDED):
            return folder
    return None
