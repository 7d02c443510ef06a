"""Runs clang-tidy on every source that a build compiles, or on those under the folders given: tidy.py BUILD [FOLDER...]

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

from unity import blamed, files_of, without_clashes

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ["device", "jit", "kernels", "runtime", "samples", "tests"]
FILES_PER_UNIT = 48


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


def find_units(build: Path, folders: list[str]) -> list[Unit]:
    groups = defaultdict(set)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"]).resolve()
        for source in files_of(file):
            if any(source.is_relative_to(ROOT / folder) for folder in folders):
                groups[clang_flags(entry["command"])].add(source)
    return [
        Unit(files[first : first + FILES_PER_UNIT], flags)
        for flags, group in groups.items()
        for files in without_clashes(sorted(group))
        for first in range(0, len(files), FILES_PER_UNIT)
    ]


def run_tidy(unit: Unit, *options: str) -> str:
    """What clang-tidy objects to; empty if nothing."""
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
        for number, file in enumerate(unit.files):
            joined.write(f'#define main main_{number}\n#include "{file}"\n#undef main\n')
        joined.flush()
        source = joined.name if len(unit.files) > 1 else str(unit.files[0])
        command = ["clang-tidy-14", "--quiet", f"--config-file={ROOT}/.clang-tidy", *options, source, "--", *unit.flags]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return "" if result.returncode == 0 else result.stdout or f"clang-tidy failed on {unit.files}: {result.stderr}"


def findings(unit: Unit) -> str:
    # The files may clash in a way that their text does not show. A run with a single cheap check tells.
    if len(unit.files) > 1 and (errors := run_tidy(unit, "--checks=-*,bugprone-no-escape")):
        return "".join(findings(Unit(files, unit.flags)) for files in blamed(unit.files, errors))
    return run_tidy(unit)


def main() -> int:
    units = sorted(find_units(Path(sys.argv[1]), sys.argv[2:] or FOLDERS), key=lambda unit: -len(unit.files))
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
