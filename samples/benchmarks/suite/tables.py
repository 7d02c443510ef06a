"""The results as Markdown."""

from collections.abc import Callable, Iterable

from .results import Json

Table = list[list[str]]


def number(us: float) -> str:
    return f"{us:,.0f}" if us >= 1000 else f"{us:.1f}"


def time(side: Json, key: str = "us") -> str:
    return number(side[key]) if key in side else "missing" if "missing" in side else "refused"


def milliseconds(side: Json) -> str:
    return (
        f"{side['us'] / 1e3:.{3 if side['us'] < 1e3 else 2 if side['us'] < 1e4 else 1}f}"
        if "us" in side
        else time(side)
    )


def efficiency(side: Json) -> str:
    return f"{side['efficiency']:.1%}" if "efficiency" in side else ""


def share(row: Json, peer: Json) -> str:
    return f"{row['us'] / peer['us']:.3f}" if "us" in row and "us" in peer else ""


def speed_up(row: Json, peer: Json) -> str:
    return f"{peer['us'] / row['us']:.2f}" if "us" in row and "us" in peer else ""


def distinct(rows: Iterable[Json], key: str) -> list[object]:
    return list(dict.fromkeys(row[key] for row in rows))


def beside_peers(rows: list[Json]) -> Table:
    names = list(dict.fromkeys(name for row in rows for name in row.get("peers", {})))
    table = [["", "everkernel", *(title for name in names for title in (name, "Speed-up"))]]
    for row in rows:
        table.append([row["name"], time(row)])
        for name in names:
            peer = row.get("peers", {}).get(name)
            table[-1] += [time(peer), speed_up(row, peer)] if peer else ["", ""]
    return table


def decode(rows: list[Json]) -> Table:
    row = rows[0]
    table = [[row["name"], "Per token", "Tokens/s", "Efficiency", "Logits' rms error"]]
    for name, side in {"everkernel": row, **row["peers"]}.items():
        speed = f"{1e6 / side['us']:,.0f}" if "us" in side else ""
        of_floor = f"{row['floor_us'] / side['us']:.1%}" if "us" in side and "floor_us" in row else ""
        error = f"{side['logits_rms_error']:.4f}" if "logits_rms_error" in side else ""
        table.append([name, time(side), speed, of_floor, error])
    return table


def workloads(rows: list[Json]) -> Table:
    table = [["Workload", "Median", "p99", "Floor", "Efficiency", "First token"]]
    for row in rows:
        median, p99, floor, first = (time(row, key) for key in ("us", "p99_us", "floor_us", "first_token_us"))
        table.append([row["name"], median, p99, floor, efficiency(row), first])
    return table


def beside_vllm(row: Json) -> list[str]:
    peer = row.get("peers", {}).get("vLLM")
    return [milliseconds(peer), speed_up(row, peer)] if peer else ["", ""]


def widths(rows: list[Json]) -> Table:
    table = [["A step", "everkernel, ms", "Efficiency", "Tokens/s", "vLLM, ms", "Speed-up"]]
    for row in rows:
        speed = f"{1e6 * row['requests'] / row['us']:,.0f}" if "us" in row else ""
        table.append([row["name"], milliseconds(row), efficiency(row), speed, *beside_vllm(row)])
    return table


def prompts(rows: list[Json]) -> Table:
    table = [["A prompt", "everkernel, ms", "TFLOPS", "vLLM, ms", "Speed-up"]]
    for row in rows:
        rate = f"{row['flops'] / row['us'] / 1e6:.0f}" if "us" in row and "flops" in row else ""
        table.append([row["name"], milliseconds(row), rate, *beside_vllm(row)])
    return table


def families(rows: list[Json]) -> Table:
    table = [["", "everkernel, ms", "Floor, ms", "Efficiency", "Experts read"]]
    for row in rows:
        floor = milliseconds({"us": row["floor_us"]}) if "floor_us" in row else ""
        read = f"{row['experts_read']:.1f} of {row['experts']}" if "experts_read" in row else ""
        table.append([row["name"], milliseconds(row), floor, efficiency(row), read])
    return table


def bits_per_weight(row: Json) -> str:
    return f"{row['bits_per_weight']:.2f}" if "bits_per_weight" in row else ""


def compression(rows: list[Json]) -> Table:
    table = [["", "Compressed, ms", "Efficiency", "Plain, ms", "Efficiency", "Share", "Bits per weight", "Same logits"]]
    for row in rows:
        (plain,) = row["peers"].values()
        times = [milliseconds(row), efficiency(row), milliseconds(plain), efficiency(plain), share(row, plain)]
        same = {True: "yes", False: "no", None: ""}[row.get("same_logits")]
        table.append([row["name"], *times, bits_per_weight(row), same])
    return table


def loading(rows: list[Json]) -> Table:
    table = [["Loading", "Compressed, ms", "Plain, ms", "Share", "Bits per weight"]]
    for row in rows:
        (plain,) = row["peers"].values()
        table.append([row["name"], milliseconds(row), milliseconds(plain), share(row, plain), bits_per_weight(row)])
    return table


def grid(rows: list[Json], down: str, across: str) -> Table:
    """A cell is our time, the peer's and the speed-up."""
    columns = distinct(rows, across)
    table = [[f"everkernel / {next(iter(rows[0]['peers']))} (speed-up)", *map(str, columns)]]
    for label in distinct(rows, down):
        table.append([str(label), *[""] * len(columns)])
        for row in (row for row in rows if row[down] == label):
            (peer,) = row["peers"].values()
            cell = f"{time(row)} / {time(peer)} ({speed_up(row, peer)})"
            table[-1][1 + columns.index(row[across])] = cell.removesuffix(" ()")
    return table


def by_rows(rows: list[Json]) -> Table:
    return grid([row | {"count": f"{row['rows']} row" + "s" * (row["rows"] > 1)} for row in rows], "name", "count")


def sort(rows: list[Json]) -> Table:
    return grid([row | dict(zip(("size", "kind"), row["name"].split(), strict=True)) for row in rows], "size", "kind")


LAYOUTS: dict[str, Callable[[list[Json]], Table]] = {
    "decode": decode,
    "workloads": workloads,
    "widths": widths,
    "prompts": prompts,
    "compression": compression,
    "families": families,
    "loading": loading,
    "sampling": by_rows,
    "gemm": by_rows,
    "sort": sort,
    "primitives": sort,
}


def markdown(table: Table) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    return "\n".join([lines[0], "|---" * len(table[0]) + "|", *lines[1:]])


def tables(results: Json) -> str:
    parts = [f"# {results['card']}", "Times are in us, unless a column says ms."]
    for name, section in results["sections"].items():
        rows = section["rows"]
        layout = beside_peers if rows[0]["name"] == "all" else LAYOUTS.get(name, beside_peers)
        versions = ", ".join(f"{package} {version}" for package, version in section["versions"].items())
        run = f"Measured on {section['date']} with {versions}; {section['read_gb_per_second']:.0f} GB/s were read."
        parts += [f"## {name}", f"{section['method']} {run}", markdown(layout(rows))]
    return "\n\n".join(parts)
