"""The sections that are timed one by one, and the commands that compile all sections' kernels."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from .plan import Plan, Workload
from .programs import Command, Programs
from .results import BenchmarkError, Json, outcome
from .workloads import PLAIN, as_first_token, as_step, chosen_workloads

if TYPE_CHECKING:
    from .torch_peers import TorchPeers

Timers = dict[str, Callable[[], Json]]
LOADS = 3
SORT_BITS = "14,16,18,20,22,24,26,28"


@dataclass
class Session:
    plan: Plan
    programs: Programs
    folder: Path
    """For the checkpoint and the logits."""
    torch: "TorchPeers | None" = None
    no_torch: Json = field(default_factory=lambda: {"missing": "It was left out with --no-torch."})
    timers: dict[tuple[str, int], Timers] = field(default_factory=dict)
    """Of the peers that have been prepared, by section and length of the prompt."""
    read_gb_per_second: float = 0

    def prompt(self, length: int) -> list[int]:
        return random.Random(length).choices(range(self.plan.config["vocab_size"]), k=length)

    def on_checkpoint(self, section: str, lengths: list[int], new_tokens: int, trials: int) -> list[Json]:
        """Our results for prompts of these lengths, if their logits pass the judge, each with its peers'."""
        model = str(self.torch.checkpoint) if self.torch else self.plan.preset
        workloads = [
            [
                *("--model", model, "--ignore-eos", "--new-tokens", str(new_tokens)),
                *("--prompt-ids", ",".join(map(str, self.prompt(length)))),
                *("--dump-logits", str(self.folder / f"logits{length}")),
            ]
            for length in lengths
        ]
        results = zip(lengths, self.programs.decoding(workloads, trials), strict=True)
        return [
            outcome(self.judged, length, result) | {"peers": self.time_peers(section, length)}
            for length, result in results
        ]

    def judged(self, length: int, result: Json) -> Json:
        if "error" in result:
            raise BenchmarkError(result["error"])
        if not self.torch:
            return result
        return result | self.torch.check_dump(self.prompt(length), result["tokens"], self.folder / f"logits{length}")

    def time_peers(self, section: str, length: int) -> Json:
        if not self.torch:
            return {"PyTorch": self.no_torch}
        return {name: timer() for name, timer in self.timers[section, length].items()}


def decode(session: Session) -> list[Json]:
    plan = session.plan
    (result,) = session.on_checkpoint("decode", [plan.prompt_length], plan.new_tokens, trials=3)
    return [{"name": plan.name, "prompt_length": plan.prompt_length} | as_step(result, session.read_gb_per_second)]


def first_token(session: Session) -> list[Json]:
    lengths = list(session.plan.first_token_prompts)
    # The second token lets `decoding` compare decoding with prefill.
    results = session.on_checkpoint("first-token", lengths, new_tokens=2, trials=15)
    return [
        {"name": f"{session.plan.name}, {length} tokens"} | as_first_token(result)
        for length, result in zip(lengths, results, strict=True)
    ]


def loading(session: Session) -> list[Json]:
    def summary(loads: list[Json]) -> Json:
        failed = [load for load in loads if "error" in load]
        return failed[0] if failed else loads[0] | {"us": 1e6 * median(load["load_seconds"] for load in loads)}

    rows = []
    for model in (*session.plan.checkpoints, Workload(session.plan.name, session.plan.preset)):
        # Taking turns makes `decoding` load anew each time.
        loads = session.programs.decoding([model.arguments(), model.plain().arguments()] * LOADS, trials=0)
        rows.append({"name": model.name} | summary(loads[0::2]) | {"peers": {PLAIN: summary(loads[1::2])}})
    return rows


def sampling(session: Session) -> list[Json]:
    vocabulary = session.plan.config["vocab_size"]
    counts = ",".join(map(str, session.plan.sampling_rows))
    command = Command("sampling", ["--json", "--rows", counts, "--vocabulary", str(vocabulary)])
    rows: list[Json] = session.programs.run(command)["results"]
    for row in rows:
        request, torch = row.pop("request"), session.torch
        peer = torch.time_sampler(request, row["rows"], vocabulary) if torch else session.no_torch
        row["peers"] = {"PyTorch in a CUDA graph": peer}
    return rows


def sort(session: Session) -> list[Json]:
    rows: list[Json] = session.programs.run(Command("sort", ["--json", "--sizes", SORT_BITS]))["results"]
    for row in rows:
        row["name"] = f"2^{row['bits']} {'pairs' if row['pairs'] else 'keys'}"
        row["peers"] = {"CUB": {"us": row.pop("cub_us")}}
    return rows


def primitives(session: Session) -> list[Json]:
    rows: list[Json] = session.programs.run(Command("primitives", ["--json"]))["results"]
    for row in rows:
        row["name"] = f"2^{row['bits']} {row['primitive']}"
        row["peers"] = {"CUB": {"us": row.pop("cub_us")}}
    return rows


def gemm(session: Session) -> list[Json]:
    rows: list[Json] = session.programs.run(Command("gemm", ["--json"]))["results"]
    for row in rows:
        row["name"] = row.pop("matrix")
        row["peers"] = {"cuBLAS": {"us": row.pop("cublas_us")}}
    return rows


def round_trip(session: Session) -> list[Json]:
    rows: list[Json] = session.programs.run(Command("latency", ["--json"]))["results"]
    rows[0]["peers"] = {"launch and synchronise": outcome(session.programs.run, Command("launch", []))}
    return rows


def own_tasks(session: Session) -> list[Json]:
    command = Command("own_tasks", ["--model", session.plan.preset, *session.plan.own_task_sizes])
    rows: list[Json] = session.programs.run(command)["results"]
    kernels = outcome(session.programs.run, Command("own_kernels", []))
    for row in rows:
        if kernel := row.pop("kernel"):
            row["peers"] = {"ordinary kernels": kernels.get(kernel, kernels)}
    return rows


def splats(session: Session) -> list[Json]:
    def ours(count: int) -> Json:
        report = session.programs.run(Command("../splats", ["--json", "--count", str(count)]))
        return {"us": report["median_us"], "pairs": report["pairs"]}

    def edit() -> Json:
        return {"us": session.programs.run(Command("../splats", ["--json", "--count", "0", "--time-edit"]))["edit_us"]}

    frames = [
        {"name": f"a frame of {count:,} Gaussians"}
        | outcome(ours, count)
        | {"peers": {"ordinary kernels": outcome(session.programs.run, Command("splat_kernels", [str(count)]))}}
        for count in session.plan.splat_counts
    ]
    return [*frames, {"name": "from an edit of one type to the next frame"} | outcome(edit)]


SECTIONS = {
    "decode": decode,
    "first-token": first_token,
    "loading": loading,
    "sampling": sampling,
    "sort": sort,
    "primitives": primitives,
    "gemm": gemm,
    "round-trip": round_trip,
    "own-tasks": own_tasks,
    "splats": splats,
}

ON_CHECKPOINT = (
    "All sides load one checkpoint of random bf16 weights. The logits of each may be twice as far from those of "
    "transformers in fp32 as its bf16 ones are. Without PyTorch, it is a preset that is checked like the workloads."
)
VLLM = (
    "vLLM has random weights of its own, so only the number of its tokens is checked. It has its defaults, but for a "
    "fixed KV cache without prefix caching, and CUDA graphs for these widths only."
)
METHODS = {
    "decode": "The median time between greedy tokens as the host sees them. The compiled peer has fused matrices, a "
    "static cache and coordinate-descent tuning, and keeps two steps queued. generate's time is a mean. "
    + ON_CHECKPOINT,
    "first-token": "The median time from a prompt on the host to its first token there. The peer uses cuBLAS, fused "
    "attention and fused matrices without torch.compile, and computes logits for the last row only. " + ON_CHECKPOINT,
    "workloads": "The median time of a step, on presets with random weights. The floor is the bytes that a step must "
    "read over the read bandwidth. For the first and the last request, the last logits must be within 0.1 of their "
    "size of those that prefill gives, and greedy tokens the best of theirs. The timed run must repeat the tokens. "
    "The first token is the median of five.",
    "widths": "The median time of a step of greedy requests, checked like the workloads. Each has a prompt of its own, "
    "of 32 tokens unless stated, and gets 128 more. " + VLLM,
    "prompts": "The time from a prompt on the host to its first token there: the median of five in a row, checked like "
    "the workloads. It is bound by arithmetic, so TFLOPS stand in place of an efficiency. " + VLLM,
    "compression": "The same workloads with --compress auto and off. Each side's efficiency counts its own bytes. "
    "The logits are the same if all those of the first and the last request are equal bit for bit. That is promised "
    "only while no step, a prompt's included, has more than 32 rows.",
    "families": "Presets with experts or a DeltaNet, checked like the workloads. The time is the median of a step, or "
    "of five first tokens. The routers count the different experts that a step reads in a layer, and the floor has "
    "only those, as they are stored. Random routers spread tokens more evenly than trained ones.",
    "loading": f"The time of Model::load with --compress auto and off, which take turns: the median of {LOADS}, with "
    "files and kernels in their caches. A preset makes its weights on the device, and reads no file.",
    "sampling": "The time of a task among many that are queued, on flat fp32 logits; ours is a mean over seeds. On "
    "both sides the tokens must be among those that the request keeps, and our results must be the CPU executor's.",
    "sort": "Random 32-bit keys, alone or with 32-bit values. The output must equal that of cub::DeviceRadixSort, "
    "which is replayed in a CUDA graph.",
    "gemm": "bf16 products over more weights than L2 holds. Three rows must agree with those of cuBLAS, which is "
    "replayed in a CUDA graph.",
    "primitives": "The sum, the exclusive sums and the odd ones of random 32-bit words, many times back to back. The "
    "output must equal that of CUB, which is replayed in a CUDA graph.",
    "round-trip": "The median time of an empty task from submit to the return of wait, and of an empty kernel from "
    "its launch to the return of a spinning synchronise. There is no output to check, only the status.",
    "own-tasks": "Task types as a user would write them, and the same device code as ordinary kernels in a CUDA graph. "
    "The arrays have 2^28 floats; the gather takes 2^26 from 16 MiB; the search crosses a mesh of 141 by 141. Each "
    "side's results must equal the host's.",
    "splats": "The median time of one frame of samples/splats, 1920 by 1088, from its submit to its end. The peer runs "
    "the same device code as ordinary kernels, with CUB's scan and sort, in a CUDA graph, and is told beforehand how "
    "many pairs it sorts. On both sides, 510 pixels must agree with a direct blend on the host.",
}


def distinct_weights(plan: Plan, names: list[str]) -> list[Workload]:
    """One for each kernel that decodes."""
    models = [each.weights() for each in chosen_workloads(plan, names)]
    if {"decode", "first-token", "loading"} & set(names):
        models.append(Workload("", plan.preset))
    if "loading" in names:
        loaded = [each.weights() for each in (*plan.checkpoints, Workload("", plan.preset))]
        models += [side for each in loaded for side in (each, each.plain())]
    return list(dict.fromkeys(models))


def warming_commands(plan: Plan, names: list[str]) -> list[Command]:
    """One for each kernel, the slowest first."""
    others = {
        "gemm": Command("gemm", ["--json", "--trials", "1"]),
        "sort": Command("sort", ["--json", "--sizes", "14", "--trials", "1"]),
        "primitives": Command("primitives", ["--json", "--sizes", "14", "--trials", "1"]),
        "splats": Command("../splats", ["--count", "0"]),
        "sampling": Command("sampling", ["--json", "--vocabulary", "1024"]),
        "round-trip": Command("latency", ["--json"]),
    }
    decoders = [
        Command("decoding", ["--trials", "0"], [each.arguments()], large=each.model in plan.large_presets)
        for each in distinct_weights(plan, names)
        if each.model not in plan.huge_presets
    ]
    return decoders + [command for name, command in others.items() if name in names]
