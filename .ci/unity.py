#!/usr/bin/env python3
"""A compiler launcher for CMake's unity builds, which compile several files as one and so read each header once.

Files that use the same private name cannot share a unit. This compiles them apart and joins the objects, so a clash
costs a little time and breaks nothing.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

# clang-format starts each declaration of a namespace in the first column. Its name comes before the first of ( = { [ ;
_TYPE = re.compile(r"^(?:class|struct|enum class|enum) (\w+)", re.MULTILINE)
_OTHER = re.compile(
    r"^(?!namespace|using ::|using \w+::|template|class|struct|enum)[a-z\[A-Z][^\n(={;]*[ &*](\w+) ?[(={\[;]",
    re.MULTILINE,
)
# GCC takes an included source file for a header, in which a member of a private type would be a mistake.
_QUIET = ["-Wno-unknown-warning-option", "-Wno-subobject-linkage"]


def files_of(source: Path) -> list[Path]:
    """The files that one of CMake's unity sources includes, or else the file itself."""
    if source.parent.name != "Unity":
        return [source]
    return [Path(name).resolve() for name in re.findall(r'^#include "(.*)"$', source.read_text(), re.MULTILINE)]


def private_names(text: str) -> set[str]:
    private = "".join(re.findall(r"^namespace \{$.*?^\}  // namespace$", text, re.MULTILINE | re.DOTALL))
    return {*_TYPE.findall(private), *_OTHER.findall(private)}


def without_clashes(files: list[Path]) -> list[list[Path]]:
    """Puts each file into the first group in which no file has one of its private names."""
    groups: list[tuple[list[Path], set[str]]] = []
    for file in files:
        names = private_names(file.read_text())
        group = next((group for group in groups if group[1].isdisjoint(names)), None)
        if group is None:
            groups.append(group := ([], set()))
        group[0].append(file)
        group[1].update(names)
    return [members for members, _ in groups]


def blamed(files: list[Path], complaint: str) -> list[list[Path]]:
    """Two groups of files that did not compile together: those with errors, and the others. Or else two halves."""
    wrong = [file for file in files if re.search(rf"^{re.escape(str(file))}:[\d:]+ error", complaint, re.MULTILINE)]
    if not 0 < len(wrong) < len(files):
        wrong = files[len(files) // 2 :]
    return [[file for file in files if file not in wrong], wrong]


def main(command: list[str]) -> int:
    if Path(command[-1]).parent.name != "Unity":
        os.execvp(command[0], command)
    *compiler, _, dependencies, _, result, _, source = command  # It ends: -MF DEPENDENCIES -o RESULT -c SOURCE
    parts: list[str] = []
    groups = without_clashes(files_of(Path(source)))
    while groups:
        files, part = groups.pop(0), f"{result}.{len(parts)}"
        Path(f"{part}.cpp").write_text("".join(f'#include "{file}"\n' for file in files))
        compile_part = [*compiler, *_QUIET, "-MF", f"{part}.d", "-o", part, "-c", f"{part}.cpp"]
        run = subprocess.run(compile_part, stderr=subprocess.PIPE, text=True, errors="replace")
        if run.returncode != 0 and len(files) > 1:
            groups += blamed(files, run.stderr)
            continue
        sys.stderr.write(run.stderr)
        if run.returncode != 0:
            return run.returncode
        parts.append(part)
    # The parts' own sources are rewritten by each run, and must not count as changed inputs.
    rules = "".join(Path(f"{part}.d").read_text().replace(f"{part}.cpp", source) for part in parts)
    Path(dependencies).write_text(rules)
    return subprocess.run(["ld", "-r", "-o", result, *parts]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
