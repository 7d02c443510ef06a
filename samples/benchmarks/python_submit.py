"""Times what Python spends on one submit whose task gets another camera: 13 floats, beside 7 views that stay.

The submits queue behind a command that repeats until they are all in, so no task runs meanwhile and none is waited for.
"""

import argparse
import math
import time
from collections.abc import Callable
from typing import Any

import everkernel as ek
import numpy as np

SOURCE = """
struct Project {
  static __device__ void run(const Arguments& on, everkernel::Tile tile) {
    if (tile.index == 0 && threadIdx.x == 0) on.screen[0].x += on.camera[12];
  }
};"""
VECTORS, WORDS = ["positions", "covariances", "screen", "conics"], ["rectangles", "counts", "ranges"]
BATCH = 48  # The queue holds 64.


def on_cpu(on: Any, tile: ek.Tile) -> None:
    if tile.index == 0:
        on.screen[0, 0] += on.camera[12]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=200, help=f"of {BATCH} submits; the quickest counts")
    batches = parser.parse_args().batches

    runtime = ek.Runtime()
    vectors = {name: runtime.allocate((1024, 4), np.float32) for name in VECTORS}
    views = vectors | {name: runtime.allocate(1024, np.uint32) for name in WORDS}
    fields: dict[str, Any] = {"camera": [np.float32] * 13}
    fields |= {name: ek.InOut("float4" if name in VECTORS else np.uint32) for name in views}
    project = ek.TaskType("Project", source=SOURCE, arguments=fields, cpu=on_cpu)
    graph = ek.Graph()
    task = project(camera=[0.0] * 13, **views)
    projecting = graph.add(task)
    program, waiting = runtime.compile([graph, ek.Graph()])
    go = runtime.allocate(1, np.uint32, memory="host")

    camera = [1.0] * 13
    array = np.array(camera, np.float32)
    ways: dict[str, Callable[[], object]] = {
        "no change": lambda: runtime.submit(program),
        "the camera alone, as a list": lambda: runtime.submit(program, changes={projecting: {"camera": camera}}),
        "the camera alone, as an array": lambda: runtime.submit(program, changes={projecting: {"camera": array}}),
        "Task.replace": lambda: runtime.submit(program, changes={projecting: task.replace(camera=camera)}),
        "all arguments anew": lambda: runtime.submit(program, changes={projecting: project(camera=camera, **views)}),
    }
    least = dict.fromkeys(ways, math.inf)
    for _ in range(batches):
        runtime.copy(views["screen"], np.zeros(1, np.float32))
        for name, submit in ways.items():
            go.numpy()[0] = 0
            runtime.submit(waiting, until=go)
            began = time.perf_counter()
            for _ in range(BATCH):
                submit()
            taken = time.perf_counter() - began
            go.numpy()[0] = 1
            runtime.submit(program).wait()
            least[name] = min(least[name], taken / BATCH)
        if runtime.download(views["screen"])[0, 0] != (len(ways) - 1) * BATCH:
            raise SystemExit("Some cameras did not reach the task.")

    print(f"us for a submit on {runtime.device.name}, the least of {batches} batches")
    for name, seconds in least.items():
        print(f"{seconds * 1e6:6.1f}  {name}")


if __name__ == "__main__":
    main()
