"""Runs clang-tidy on every source that build/ compiles, or on those under the folders given.

clang-tidy spends most of its time on the libraries' headers, so neighbouring files are checked as one unit.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ["device", "jit", "kernels", "runtime", "samples", "tests"]
FILES_PER_UNIT = 12


class Unit(NamedTuple):
    files: list[Path]
    flags: tuple[str, ...]


def clang_flags(command: str) -> tuple[str, ...]:
    """The flags that say what the source means. The others may be GCC's alone."""
    words = iter(shlex.split(command))
    flags: list[str] = []
    for word in words:
        if word == "-isystem":
            flags += [word, next(words)]
        elif word.startswith(("-D", "-I", "-std=")):
            flags.append(word)
    return tuple(flags)


def find_units(folders: list[str]) -> list[Unit]:
    groups = defaultdict(list)
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text()):
        file = Path(entry["file"]).resolve()
        if any(file.is_relative_to(ROOT / folder) for folder in folders):
            program = file if "int main(" in file.read_text() else None
            groups[program, clang_flags(entry["command"])].append(file)
    return [
        Unit(sorted(files)[first : first + FILES_PER_UNIT], flags)
        for (_, flags), files in groups.items()
        for first in range(0, len(files), FILES_PER_UNIT)
    ]


def run_tidy(unit: Unit, *options: str) -> str:
    """What clang-tidy objects to; empty if nothing."""
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
        joined.writelines(f'#include "{file}"\n' for file in unit.files)
        joined.flush()
        source = joined.name if len(unit.files) > 1 else str(unit.files[0])
        command = ["clang-tidy-14", "--quiet", f"--config-file={ROOT}/.clang-tidy", *options, source, "--", *unit.flags]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return "" if result.returncode == 0 else result.stdout or f"clang-tidy failed on {unit.files}: {result.stderr}"


def findings(unit: Unit) -> str:
    # Two of the files may use one private name. A run with a single cheap check tells.
    if len(unit.files) > 1 and run_tidy(unit, "--checks=-*,bugprone-no-escape"):
        half = len(unit.files) // 2
        return findings(Unit(unit.files[:half], unit.flags)) + findings(Unit(unit.files[half:], unit.flags))
    return run_tidy(unit)


def main() -> int:
    units = sorted(find_units(sys.argv[1:] or FOLDERS), key=lambda unit: -len(unit.files))
    failed = 0
    with ThreadPoolExecutor(int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", len(os.sched_getaffinity(0))))) as pool:
        for report in pool.map(findings, units):
            print(report, end="", flush=True)
            failed += bool(report)
    files = sum(len(unit.files) for unit in units)
    print(f"clang-tidy checked {files} files in {len(units)} units; {failed} units have findings.")
    return 1 if failed or not units else 0


if __name__ == "__main__":
    sys.exit(main())
