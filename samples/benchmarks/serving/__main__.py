"""python -m samples.benchmarks.serving latency|soak. Prints one JSON object, and fails if an answer was wrong."""

import argparse
import json
import sys

from .latency import measure_latency
from .soak import soak


def main() -> int:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--model", default="llama-3.2-1b", help="a preset or a folder; its tokenizer is not used")
    shared.add_argument("--device", choices=["auto", "gpu", "cpu"], default="auto")
    shared.add_argument("--cache-tokens", type=int, default=32768)
    shared.add_argument("--new-tokens", type=int, default=256, help="the longest answer")

    parser = argparse.ArgumentParser("python -m samples.benchmarks.serving")
    programs = parser.add_subparsers(required=True)
    latency = programs.add_parser("latency", parents=[shared], help="what the server adds to one client's tokens")
    latency.add_argument("--rounds", type=int, default=20)
    latency.set_defaults(run=measure_latency)
    load = programs.add_parser("soak", parents=[shared], help="clients that come, go and disconnect at random")
    load.add_argument("--clients", type=int, default=64)
    load.add_argument("--seconds", type=float, default=120)
    load.add_argument("--prompt-length", type=int, default=1024, help="the longest prompt")
    load.set_defaults(run=soak)

    arguments = parser.parse_args()
    if arguments.new_tokens < 2:
        parser.error("--new-tokens must be 2 or more")
    report = arguments.run(arguments)
    print(json.dumps(report, indent=2))
    return 1 if report.get("faults") else 0


if __name__ == "__main__":
    sys.exit(main())
