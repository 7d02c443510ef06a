"""The sections that share their timings. Each model is loaded once for all of them, and each workload timed once."""

import json
from collections.abc import Callable
from pathlib import Path

from .plan import Plan, Workload
from .programs import Programs, parse, run_to_end
from .results import Json, outcome

PLAIN = "--compress off"
UNFINISHED = {"missing": "The run ended before it was timed."}


def as_step(result: Json, read_gb_per_second: float) -> Json:
    if "us" not in result:
        return result
    floor_us = result["step_bytes"] / read_gb_per_second / 1e3
    kept = {key: value for key, value in result.items() if key != "tokens"}
    return kept | {"floor_us": floor_us, "efficiency": floor_us / result["us"]}


def as_first_token(result: Json) -> Json:
    if "us" not in result:
        return result
    of_steps = {"us", "p99_us", "first_token_us", "steps", "step_bytes", "experts_read", "tokens"}
    return {"us": result["first_token_us"]} | {key: value for key, value in result.items() if key not in of_steps}


def prompt_flops(config: Json, length: int) -> int:
    """Of the layers' products and their causal attention. The head sees only the last row."""
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    weights = config["hidden_size"] * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
    return int(2 * config["num_hidden_layers"] * length * (weights + queries * length))


def chosen_workloads(plan: Plan, names: list[str]) -> list[Workload]:
    compared = [side for each in (*plan.compression, *plan.checkpoints) for side in (each, each.plain())]
    sections = {
        "workloads": plan.workloads,
        "widths": plan.widths,
        "prompts": plan.prompts,
        "compression": compared,
        "families": plan.families,
    }
    return list(dict.fromkeys(each for name in names for each in sections.get(name, ())))


def batches(plan: Plan, names: list[str]) -> dict[Workload, list[Workload]]:
    """By their weights. The narrow ones come first, so that a Decoder is seldom made anew."""
    chosen = chosen_workloads(plan, names)
    ordered = sorted(chosen, key=lambda each: each.requests)
    return {one.weights(): [each for each in ordered if each.weights() == one.weights()] for one in chosen}


def has_vllm_shape(plan: Plan, workload: Workload) -> bool:
    return workload.weights() == Workload("", plan.vllm_preset) and not workload.options


def vllm_workloads(plan: Plan, names: list[str]) -> list[Workload]:
    chosen = chosen_workloads(plan, [name for name in names if name in {"widths", "prompts"}])
    return [each for each in chosen if has_vllm_shape(plan, each)]


def vllm_job(workload: Workload) -> Json:
    return {"requests": workload.requests, "prompt_length": workload.prompt_length, "new_tokens": workload.new_tokens}


def vllm_arguments(plan: Plan, workloads: list[Workload]) -> list[str]:
    order = {"config": plan.vllm_config, "jobs": [vllm_job(each) for each in workloads]}
    return [str(Path(__file__).with_name("vllm_peer.py")), json.dumps(order)]


class Timings:
    def __init__(self, plan: Plan, programs: Programs, read_gb_per_second: float) -> None:
        self.plan, self.programs, self.read_gb_per_second = plan, programs, read_gb_per_second
        self.ours: dict[Workload, Json] = {}
        self.vllm: dict[Workload, Json] = {}
        self.no_vllm: Json = UNFINISHED
        """For the workloads of which it has not spoken."""
        self.versions: dict[str, str] = {}

    def time_ours(self, workloads: list[Workload]) -> None:
        results = self.programs.decoding([each.arguments() for each in workloads], trials=1)
        for each, result in zip(workloads, results, strict=True):
            self.ours[each] = (
                as_step(result, self.read_gb_per_second) if each.new_tokens > 1 else as_first_token(result)
            )

    def time_vllm(self, python: Path, workloads: list[Workload]) -> None:
        words = [str(python), *vllm_arguments(self.plan, workloads)]
        text, failure = run_to_end("vLLM", words, "", self.programs.time_limit)
        self.no_vllm = {"error": failure or "vLLM printed no result."}
        for report in (outcome(parse, "vLLM", line) for line in text.splitlines()):
            if "version" in report:
                self.versions["vLLM"] = report["version"]
            elif job := report.pop("job", None):
                self.vllm |= {each: report for each in workloads if vllm_job(each) == job}
            else:
                self.no_vllm = report

    def result(self, workload: Workload) -> Json:
        return {"arguments": " ".join(workload.arguments())} | self.ours.get(workload, UNFINISHED)

    def row(self, workload: Workload) -> Json:
        return {"name": workload.name, "requests": workload.requests} | self.result(workload)

    def beside_vllm(self, workload: Workload) -> Json:
        if not has_vllm_shape(self.plan, workload):
            return self.row(workload)
        flops = {"flops": prompt_flops(self.plan.vllm_config, workload.prompt_length)}
        peers = {"peers": {"vLLM": self.vllm.get(workload, self.no_vllm)}}
        return self.row(workload) | (flops if workload.new_tokens == 1 else {}) | peers

    def beside_plain(self, workload: Workload) -> Json:
        row, plain = self.row(workload), self.result(workload.plain())
        if "us" in row and "us" in plain:
            row["same_logits"] = row["logits_digest"] == plain["logits_digest"]
        return row | {"peers": {PLAIN: plain}}


SHARING: dict[str, Callable[[Timings], list[Json]]] = {
    "widths": lambda timings: [timings.beside_vllm(each) for each in timings.plan.widths],
    "prompts": lambda timings: [timings.beside_vllm(each) for each in timings.plan.prompts],
    "compression": lambda timings: [
        timings.beside_plain(each) for each in (*timings.plan.compression, *timings.plan.checkpoints)
    ],
    "families": lambda timings: [timings.row(each) for each in timings.plan.families],
    "workloads": lambda timings: [timings.row(each) for each in timings.plan.workloads],
}
