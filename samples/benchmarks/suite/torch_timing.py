"""CUDA graphs and clocks for the PyTorch peers. On the CPU the same code runs without a graph."""

import statistics
import time
from collections.abc import Callable

import torch


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def capture(work: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """`work` runs once before it is captured, which lets its libraries load, compile and tune."""
    work()
    if device.type != "cuda":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    # A graph does not keep alive the tensors that it reads, but `work` does.
    def replay(_work: object = work) -> None:
        graph.replay()

    return replay


def median_us(work: Callable[[], object], trials: int) -> float:
    """`work` must wait for the device."""
    times = []
    for _ in range(trials):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)
