"""A run of the suite: everything compiles at once, and then one thing at a time is timed."""

import datetime
import platform
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from .plan import Plan
from .programs import BANDWIDTH, Programs
from .results import Json, outcome
from .sections import METHODS, SECTIONS, Session, warming_commands
from .workloads import SHARING, Timings, batches, vllm_workloads


def prepare_torch(session: Session, names: list[str]) -> Json:
    from .torch_peers import TorchPeers

    plan = session.plan
    torch = TorchPeers(plan.config, session.folder)
    if {"decode", "first-token"} & set(names):
        torch.save_checkpoint()
    if "decode" in names:
        length = plan.prompt_length
        session.timers["decode", length] = torch.prepare_decode(session.prompt(length), plan.new_tokens)
    for length in plan.first_token_prompts if "first-token" in names else ():
        session.timers["first-token", length] = torch.prepare_first_token(session.prompt(length))
    session.torch = torch
    return {}


def time_section(session: Session, name: str) -> list[Json]:
    result = outcome(lambda: {"rows": SECTIONS[name](session)})
    rows: list[Json] = result.get("rows", [{"name": "all"} | result])
    return rows


def measure(programs: Programs, names: list[str], plan: Plan, with_torch: bool, vllm: Path | None) -> Iterator[Json]:
    """Yields the results so far after each model or section. `vllm` is the Python to run it with."""
    start = time.monotonic()

    def say(text: str) -> None:
        print(f"{time.monotonic() - start:4.0f} s  {text}", file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory(prefix="everkernel-") as folder:
        session = Session(plan, programs, Path(folder))
        say("compiling")
        programs.start_warming([*warming_commands(plan, names), BANDWIDTH])
        versions = {"Python": platform.python_version()} | programs.versions()
        if with_torch and {"decode", "first-token", "sampling"} & set(names):
            session.no_torch = outcome(prepare_torch, session, names)
        programs.wait_until_warm()

        device = programs.device()
        session.read_gb_per_second = device["read_gb_per_second"]
        if session.torch and device["gpu"] != (session.torch.device.type == "cuda"):
            session.torch, session.no_torch = None, {"missing": "Only one of PyTorch and everkernel can use the GPU."}
        say(f"{device['device']} reads {session.read_gb_per_second:.0f} GB/s")
        run: Json = {
            "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
            "versions": versions | (session.torch.versions if session.torch else {}),
            "read_gb_per_second": session.read_gb_per_second,
        }
        timings = Timings(plan, programs, session.read_gb_per_second)
        rows: dict[str, list[Json]] = {}

        def results() -> Json:
            rows.update({name: SHARING[name](timings) for name in names if name in SHARING})
            run["versions"] |= timings.versions
            sections = {name: run | {"method": METHODS[name], "rows": rows[name]} for name in names if rows.get(name)}
            return {"card": f"{device['device']} ({device['sms']} SMs)", "sections": sections}

        if not vllm:
            timings.no_vllm = {"missing": "It was left out with --no-vllm."}
        elif not device["gpu"]:
            timings.no_vllm = {"missing": "everkernel is not on a GPU."}
        for weights, workloads in batches(plan, names).items():
            timings.time_ours(workloads)
            say(f"timed {weights.model} --quantize {weights.quantize} --compress {weights.compress}")
            yield results()
        if vllm and device["gpu"] and (workloads := vllm_workloads(plan, names)):
            timings.time_vllm(vllm, workloads)
            say("timed vLLM")
            yield results()
        for name in (name for name in names if name in SECTIONS):
            rows[name] = time_section(session, name)
            say(f"timed {name}")
            yield results()
        # Its tuning takes longest of all, so it comes last, and a run that is cut short loses nothing else.
        if "decode" in names and session.torch:
            compiled = session.torch.time_compiled(session.prompt(plan.prompt_length), plan.new_tokens)
            rows["decode"][0].setdefault("peers", {}).update(compiled)
            say("timed torch.compile")
            yield results()
