"""The results as SVG charts. What is missing or was refused is not drawn."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .results import Json

OURS, PEER, INK = "#1a73c8", "#9aa3ad", "#24292f"
# Text stays text, and the same results give the same bytes.
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "everkernel",
    "font.family": "sans-serif",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
}


def timed(results: Json, section: str) -> list[Json]:
    return [row for row in results["sections"].get(section, {}).get("rows", []) if "us" in row]


def bars(title: str, names: list[str], values: list[float], labels: list[str], colours: list[str]) -> tuple[Any, Any]:
    figure = Figure(figsize=(8, 1.3 + 0.36 * len(names)), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold", fontsize=11)
    axes = figure.subplots()
    axes.bar_label(axes.barh(names, values, color=colours, height=0.68), labels, padding=4)
    axes.margins(y=0.02)
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    return figure, axes


def headline(results: Json) -> Any:
    if not (rows := timed(results, "decode")):
        return None
    row = rows[0]
    sides = {"everkernel": row} | {name: peer for name, peer in row["peers"].items() if "us" in peer}
    speeds = [1e6 / side["us"] for side in sides.values()]
    title = f"Decoding one request: {row['name']} shape, bf16, {results['card']}"
    colours = [OURS] + [PEER] * (len(sides) - 1)
    figure, axes = bars(title, list(sides), speeds, [""] * len(sides), colours)
    limit = 1e6 / row["floor_us"]
    for place, speed in enumerate(speeds):
        inside = speed > 0.5 * limit
        style = {"ha": "right", "color": "white" if place == 0 else INK} if inside else {"color": INK}
        offset = (-5 if inside else 5, 0)
        axes.annotate(f"{speed:,.0f}", (speed, place), offset, textcoords="offset points", va="center", **style)
    axes.axvline(limit, color=INK, linestyle="--", linewidth=1)
    note = f"limit of memory bandwidth: {limit:,.0f}"
    axes.annotate(note, (limit, len(sides) - 1), (-5, 0), textcoords="offset points", ha="right", va="center")
    axes.set(xlabel="tokens per second", xlim=(0, 1.03 * max(limit, *speeds)))
    return figure


def efficiency(results: Json) -> Any:
    if not (rows := timed(results, "workloads")):
        return None
    shares = [100 * row["efficiency"] for row in rows]
    labels = [f"{share:.0f}%, {row['us']:,.0f} us" for share, row in zip(shares, rows, strict=True)]
    title = f"A decoding step beside the time to read its bytes: {results['card']}"
    figure, axes = bars(title, [row["name"] for row in rows], shares, labels, [OURS] * len(rows))
    axes.set(xlabel="efficiency, %", xlim=(0, max(100, *shares) + 25), xticks=range(0, 101, 20))
    axes.spines["bottom"].set_bounds(0, 100)
    return figure


def beside_vllm(results: Json) -> Any:
    if not (rows := [row for row in timed(results, "widths") if "us" in row.get("peers", {}).get("vLLM", {})]):
        return None
    figure = Figure(figsize=(8, 1.3 + 0.5 * len(rows)), layout="constrained")
    figure.suptitle(f"A decoding step: {results['card']}", x=0.01, ha="left", fontweight="bold", fontsize=11)
    axes = figure.subplots()
    sides = {"everkernel": (rows, OURS, -0.2), "vLLM": ([row["peers"]["vLLM"] for row in rows], PEER, 0.2)}
    for name, (times, colour, offset) in sides.items():
        places = [place + offset for place in range(len(rows))]
        drawn = axes.barh(places, [side["us"] / 1e3 for side in times], color=colour, height=0.38, label=name)
        axes.bar_label(drawn, fmt="%.2f", padding=4)
    axes.set(xlabel="ms; less is better", yticks=range(len(rows)), yticklabels=[row["name"] for row in rows])
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    figure.legend(frameon=False, ncols=2, loc="upper right")
    return figure


def speed_ups(results: Json) -> Any:
    panels = {"gemm": ("GEMM beside cuBLAS", "rows"), "sort": ("Sort beside CUB", "items")}
    if not (drawn := [name for name in panels if timed(results, name)]):
        return None
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    figure.suptitle(f"Above 1, everkernel is faster: {results['card']}", x=0.01, ha="left", fontweight="bold", size=11)
    for axes, section in zip(figure.subplots(1, len(drawn), squeeze=False)[0], drawn, strict=True):
        lines: dict[str, list[tuple[int, float]]] = {}
        for row in timed(results, section):
            name, x = (row["name"], row["rows"]) if section == "gemm" else (row["name"].split()[1], 2 ** row["bits"])
            (peer,) = row["peers"].values()
            lines.setdefault(name, []).append((x, peer["us"] / row["us"]))
        for name, points in lines.items():
            axes.plot(*zip(*points, strict=True), marker=".", linewidth=1.2, label=name)
        axes.axhline(1, color=INK, linestyle="--", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.set(title=panels[section][0], xlabel=panels[section][1], ylabel="speed-up", ylim=(0, None))
        axes.legend(frameon=False, fontsize=8, ncols=2, loc="lower left")
    return figure


def draw(results: Json, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(STYLE):
        charts = {"decode": headline, "efficiency": efficiency, "vllm": beside_vllm, "speed-ups": speed_ups}
        for name, chart in charts.items():
            if figure := chart(results):
                figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})
