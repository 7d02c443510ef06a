"""Runs the C++ benchmarks of a build folder."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from .results import BenchmarkError, Json, MissingError

TIME_LIMIT_SECONDS = 600
MOST_WARMERS = 7


@dataclass(frozen=True)
class Command:
    program: str
    arguments: list[str]
    workloads: list[list[str]] | None = None
    """The input of `decoding`."""


BANDWIDTH = Command("decoding", ["--bandwidth"])


class Programs:
    def __init__(self, build: Path) -> None:
        self.folder = build.resolve() / "samples/benchmarks"
        self.warmers: list[Future[Json]] = []

    def run(self, command: Command) -> Json:
        path = self.folder / command.program
        if not path.is_file():
            raise MissingError(f"{path.name} is not built. CUB, cuBLAS and launches need -DEVERKERNEL_PEERS=ON.")
        done = subprocess.run(
            [path, *command.arguments],
            input=json.dumps(command.workloads),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIME_LIMIT_SECONDS,
            check=False,
        )
        if done.returncode != 0:
            raise BenchmarkError(f"{path.name} ended with status {done.returncode}: {done.stderr.strip()[-500:]}")

        def refuse(constant: str) -> None:
            raise BenchmarkError(f"{path.name} printed {constant}.")

        report: Json = json.loads(done.stdout, parse_constant=refuse)
        return report

    def start_warming(self, commands: list[Command]) -> None:
        """Fills the kernel cache. A failure is left for the timed run to meet and report."""
        pool = ThreadPoolExecutor(min(MOST_WARMERS, os.cpu_count() or 1))
        self.warmers = [pool.submit(self.run, command) for command in commands]
        pool.shutdown(wait=False)

    def wait_until_warm(self) -> None:
        wait(self.warmers)

    def device(self) -> Json:
        """Its name, its SMs and its read bandwidth."""
        return self.run(BANDWIDTH)

    def versions(self) -> dict[str, str]:
        """Of the driver and of NVRTC, as far as they can be had."""
        questions = {
            "driver": (["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"], r"^([\d.]+)"),
            "NVRTC": ([str(self.folder.parent / "doctor")], r"passed with NVRTC ([\d.]+)"),
        }
        versions = {}
        for name, (command, pattern) in questions.items():
            if not shutil.which(command[0]):
                continue
            done = subprocess.run(command, capture_output=True, text=True, timeout=TIME_LIMIT_SECONDS, check=False)
            if found := re.search(pattern, done.stdout):
                versions[name] = found[1]
        return versions
