"""Runs clang-tidy on every source that build/ compiles, or on those under the folders given.

clang-tidy spends most of its time on the libraries' headers, so the files of a folder are checked as one unit.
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

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ["device", "jit", "kernels", "runtime", "samples", "tests"]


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


def find_units(folders: list[str]) -> dict[tuple[Path, tuple[str, ...]], list[Path]]:
    units = defaultdict(list)
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text()):
        file = Path(entry["file"]).resolve()
        if any(file.is_relative_to(ROOT / folder) for folder in folders):
            unit = file if "int main(" in file.read_text() else file.parent
            units[unit, clang_flags(entry["command"])].append(file)
    return units


def findings(files: list[Path], flags: tuple[str, ...]) -> str:
    """What clang-tidy objects to; empty if nothing."""
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.writelines(f'#include "{file}"\n' for file in files)
        unit.flush()
        source = unit.name if len(files) > 1 else str(files[0])
        command = ["clang-tidy-14", "--quiet", f"--config-file={ROOT}/.clang-tidy", source, "--", *flags]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return ""
    if len(files) > 1 and "[clang-diagnostic-error]" in result.stdout:
        # Two of the files may use one private name.
        half = len(files) // 2
        return findings(files[:half], flags) + findings(files[half:], flags)
    return result.stdout or f"clang-tidy failed on {files[0]}: {result.stderr}"


def main() -> int:
    units = find_units(sys.argv[1:] or FOLDERS)
    largest_first = sorted(units.items(), key=lambda unit: -len(unit[1]))
    failed = 0
    with ThreadPoolExecutor(int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", len(os.sched_getaffinity(0))))) as pool:
        for report in pool.map(lambda unit: findings(unit[1], unit[0][1]), largest_first):
            print(report, end="", flush=True)
            failed += bool(report)
    print(f"clang-tidy checked {sum(map(len, units.values()))} files in {len(units)} units; {failed} have findings.")
    return 1 if failed or not units else 0


if __name__ == "__main__":
    sys.exit(main())
