"""Measures everkernel beside its peers, and draws the results."""

import argparse
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from . import results
from .measure import measure
from .plan import Plan, Workload
from .programs import TIME_LIMIT_SECONDS, WARMERS, Programs
from .sections import SECTIONS
from .tables import tables
from .workloads import SHARING

NAMES = [*SHARING, *SECTIONS]


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m samples.benchmarks.suite", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="check and time everything, write JSON and print tables")
    run.add_argument("--build", type=Path, default=Path("build"), help="the build folder (default: build)")
    run.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    run.add_argument("--sections", nargs="+", choices=NAMES, default=NAMES, help="default: all")
    run.add_argument("--no-torch", action="store_true", help="leave out the peers that need PyTorch")
    run.add_argument("--no-vllm", action="store_true", help="leave out vLLM, which takes minutes to start")
    run.add_argument("--vllm-python", type=Path, default=Path(sys.executable), help="if vLLM has its own environment")
    run.add_argument("--checkpoints", nargs="+", type=Path, default=[], help="folders, for compression and loading")
    run.add_argument("--time-limit", type=float, default=TIME_LIMIT_SECONDS, help="of each program, in seconds")
    run.add_argument("--warmers", type=int, default=WARMERS, help="models that load and compile at once; 6 suit 80 GB")
    report = commands.add_parser("report", help="merge results from one card, print tables and draw charts")
    report.add_argument("files", nargs="+", type=Path, help="a later file's section replaces an earlier one's")
    report.add_argument("--output", type=Path, help="the file for the merged JSON")
    report.add_argument("--charts", type=Path, help="the folder for the charts, which need matplotlib")
    return parser.parse_args(words)


def run(arguments: argparse.Namespace, plan: Plan) -> results.Json:
    if not (arguments.build / "samples/benchmarks/decoding").is_file():
        raise results.BenchmarkError(f"{arguments.build} has no samples/benchmarks/decoding. Build it, or see --build.")
    # A wrong path must not be found out after minutes of work.
    for folder in arguments.checkpoints:
        if not (folder / "config.json").is_file():
            raise results.BenchmarkError(f"{folder} has no config.json, so it is no checkpoint.")
    if not shutil.which(arguments.vllm_python):
        raise results.BenchmarkError(f"--vllm-python names {arguments.vllm_python}, which is no program.")
    arguments.output.touch()
    lengths = Workload("", "", prompt_length=plan.prompt_length, new_tokens=plan.new_tokens)
    folders = [folder.absolute() for folder in arguments.checkpoints]
    plan = replace(plan, checkpoints=tuple(replace(lengths, name=each.name, model=str(each)) for each in folders))
    programs = Programs(arguments.build, arguments.time_limit, arguments.warmers)
    names = list(dict.fromkeys(arguments.sections))
    vllm = None if arguments.no_vllm else arguments.vllm_python
    for measured in measure(programs, names, plan, not arguments.no_torch, vllm):
        results.write(measured, arguments.output)
    return results.read([arguments.output])


def report(arguments: argparse.Namespace) -> results.Json:
    merged = results.read(arguments.files)
    if arguments.output:
        results.write(merged, arguments.output)
    if arguments.charts:
        from .charts import draw

        draw(merged, arguments.charts)
    return merged


def main(words: list[str], plan: Plan) -> int:
    """Returns 1 if a result was refused. What is merely missing is no failure."""
    arguments = parse(words)
    try:
        measured = run(arguments, plan) if arguments.command == "run" else report(arguments)
    except (results.BenchmarkError, OSError, ImportError) as error:
        print(error, file=sys.stderr)
        return 1
    print(tables(measured))
    for kind in ("missing", "error"):
        for fault in results.faults(measured, kind):
            print(f"{kind}: {fault}", file=sys.stderr)
    return int(any(results.faults(measured, "error")))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], Plan()))
