"""Runs the C++ benchmarks of a build folder."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from .results import BenchmarkError, Json, MissingError, outcome

TIME_LIMIT_SECONDS = 600
WARMERS = 6


@dataclass(frozen=True)
class Command:
    program: str
    arguments: list[str]
    workloads: list[list[str]] | None = None
    """The input of `decoding`."""
    large: bool = False
    """Whether it takes much of the card's memory."""


BANDWIDTH = Command("decoding", ["--bandwidth"])


def run_to_end(name: str, words: list[str], text: str, seconds: float) -> tuple[str, str | None]:
    """What a program printed, even if it then crashed or hung, and what went wrong."""
    # With pipes, a process that the program leaves behind would hold up the reader.
    with TemporaryFile("w+", errors="replace") as output, TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=output, stderr=log, text=True) as process:
            try:
                process.communicate(text, seconds)
                ending = f"ended with status {process.returncode}" if process.returncode else None
            except subprocess.TimeoutExpired:
                ending = f"took more than {seconds:g} s"
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                process.kill()
        output.seek(0)
        log.seek(0)
        return output.read(), ending and f"{name} {ending}: {log.read().strip()[-500:]}"


def parse(name: str, text: str) -> Json:
    def refuse(constant: str) -> None:
        raise BenchmarkError(f"{name} printed {constant}.")

    report: Json = json.loads(text, parse_constant=refuse)
    return report


class Programs:
    def __init__(self, build: Path, time_limit: float = TIME_LIMIT_SECONDS, most_warmers: int = WARMERS) -> None:
        self.folder = build.resolve() / "samples/benchmarks"
        self.time_limit, self.most_warmers = time_limit, most_warmers
        self.warmers: list[tuple[Command, Future[tuple[str, str | None]]]] = []

    def output(self, command: Command) -> tuple[str, str | None]:
        path = self.folder / command.program
        if not path.is_file():
            raise MissingError(f"{path.name} is not built. CUB, cuBLAS and launches need -DEVERKERNEL_PEERS=ON.")
        return run_to_end(path.name, [str(path), *command.arguments], json.dumps(command.workloads), self.time_limit)

    def run(self, command: Command) -> Json:
        text, failure = self.output(command)
        if failure:
            raise BenchmarkError(failure)
        return parse(command.program, text)

    def decoding(self, workloads: list[list[str]], trials: int, *, retry: bool = True) -> list[Json]:
        """An outcome for each. One fault can spoil a process, so what fails after it gets a second one."""
        text, failure = self.output(Command("decoding", ["--trials", str(trials)], workloads))
        results = [outcome(parse, "decoding", line) for line in text.splitlines()]
        results += [{"error": failure or "decoding printed no result."}] * (len(workloads) - len(results))
        later = [index for index, result in enumerate(results) if "error" in result][1:]
        if retry and later:
            again = self.decoding([workloads[index] for index in later], trials, retry=False)
            for index, result in zip(later, again, strict=True):
                results[index] = result
        return results

    def start_warming(self, commands: list[Command]) -> None:
        """Fills the kernel cache, with at most a third of the warmers large. A failure is left for the timed run."""
        most = min(self.most_warmers, os.cpu_count() or 1)
        large, small = (ThreadPoolExecutor(max(count, 1)) for count in (most // 3, most - most // 3))
        self.warmers = [(each, (large if each.large else small).submit(self.output, each)) for each in commands]
        large.shutdown(wait=False)
        small.shutdown(wait=False)

    def wait_until_warm(self) -> None:
        """Those that the others left too little memory get a second turn."""
        said = [(command, "" if end.exception() else str(end.result())) for command, end in self.warmers]
        self.start_warming([command for command, text in said if "memory" in text.lower()])
        wait([end for _, end in self.warmers])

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
            if found := re.search(pattern, run_to_end(name, command, "", self.time_limit)[0]):
                versions[name] = found[1]
        return versions
