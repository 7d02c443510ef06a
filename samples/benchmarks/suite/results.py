"""The file of results.

It has `card` and `sections`. A section has `rows`, and the `method`, `date`, `versions` and `read_gb_per_second` of its
own run. A row has a `name`, an outcome, and an outcome for each of its `peers`. An outcome is a time in `us`, or an
`error` if a check or a program failed, or the reason why it is `missing`.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]
SECTION_KEYS = {"rows", "method", "date", "versions", "read_gb_per_second"}


class BenchmarkError(Exception):
    """A wrong result, or a program that failed."""


class MissingError(Exception):
    """A program or a package that is not there."""


def outcome(measure: Callable[..., Json], *arguments: object) -> Json:
    """One failure must not cost the other measurements."""
    try:
        return measure(*arguments)
    except (MissingError, ImportError) as error:
        return {"missing": str(error)}
    except BenchmarkError as error:
        return {"error": str(error)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def faults(results: Json, kind: str) -> Iterator[str]:
    """`kind` is "error" or "missing". Rows that have the same fault share a line."""
    for title, section in results["sections"].items():
        names: dict[str, list[str]] = {}
        for row in section["rows"]:
            for who, side in {"everkernel": row, **row.get("peers", {})}.items():
                if kind in side:
                    names.setdefault(f"{who}: {side[kind]}", []).append(row["name"])
        for fault, rows in names.items():
            yield f"{title}, {rows[0] if len(rows) == 1 else f'{len(rows)} rows'}, {fault}"


def read(paths: list[Path]) -> Json:
    """A later file's section replaces an earlier one's whole, so a time always stands beside peers of its own run."""
    merged: Json = {"sections": {}}
    for path in paths:
        try:
            results = json.loads(path.read_text())
            card, sections = results["card"], results["sections"]
            for name, section in sections.items():
                if not (section.keys() >= SECTION_KEYS and section["rows"]):
                    raise ValueError(f"its section {name} is incomplete.")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise BenchmarkError(f"{path} is no file of results: {error}") from error
        if merged.setdefault("card", card) != card:
            raise BenchmarkError(f"{path} is from {card}, and {paths[0]} from {merged['card']}. Keep them apart.")
        merged["sections"] |= sections
    return merged


def write(results: Json, path: Path) -> None:
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.6g}"))
    path.write_text(json.dumps(rounded, indent=1, allow_nan=False) + "\n")
