"""How many replicas there are, and which GPU each gets."""

import ctypes
import os

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def _visible_gpus() -> list[str]:
    """Asks the driver, which takes no memory on them. If it fails, the first replica says why."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    names = os.environ[_VISIBLE].split(",") if _VISIBLE in os.environ else list(map(str, range(count.value)))
    return names[: count.value]


def place_replicas(device: str, count: int | None, *, has_peers: bool) -> list[dict[str, str]]:
    """The environment variables of each replica. By default there is always another one to take an answer over."""
    gpus = [] if device == "cpu" else _visible_gpus()
    numbers = range(count or max(len(gpus), 1 if has_peers else 2))
    return [{_VISIBLE: gpus[number % len(gpus)]} if gpus else {} for number in numbers]
