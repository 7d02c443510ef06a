"""Times vLLM on random weights. It is a script, so that it can run in vLLM's own environment.

Its argument is a JSON object with a model's `config` and the `jobs`. It prints a line of JSON when vLLM has started,
and one for each job. The jobs begin when its input ends, so it can be started beside other work.
"""

import importlib.util
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ENVIRONMENT = {
    # By default vLLM reports its use to its makers, asks the Hub, and finds its address by a route to a public server.
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Greedy decoding in bf16 uses neither, and both would fetch or compile kernels.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
WIDEST_GRAPH = 512
"""vLLM's default. It captures 50 widths up to this, and here only those that the jobs have."""
FIRST_TOKENS = 5
MARGIN_TOKENS = 64


def start(config: Json, jobs: list[Json]) -> Any:
    from vllm import LLM, envs

    # The folder's name is part of the key of vLLM's compile cache.
    folder = Path(envs.VLLM_CACHE_ROOT) / "everkernel-benchmark"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    lengths = [job["prompt_length"] + job["new_tokens"] + MARGIN_TOKENS for job in jobs]
    cache_tokens = max(job["requests"] * length for job, length in zip(jobs, lengths, strict=True))
    token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    widths = {width for job in jobs for width in (job["requests"], job["prompt_length"]) if width <= WIDEST_GRAPH}
    return LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=max(lengths),
        max_num_seqs=max(job["requests"] for job in jobs),
        kv_cache_memory_bytes=(cache_tokens + MARGIN_TOKENS) * token_bytes,
        # With the cache's size given, this is only the share of the card that must be free at the start.
        gpu_memory_utilization=0.1,
        compilation_config={"cudagraph_capture_sizes": sorted(widths)},
        distributed_executor_backend="vllm_executor.FileStoreExecutor",
    ).llm_engine


def generate(engine: Any, prompts: list[list[int]], new_tokens: int) -> tuple[float, list[float]]:
    """The us until the first token, and those of each step that gave every request a further one."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    options = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA
    )
    counts = dict.fromkeys(map(str, range(len(prompts))), 0)
    began = latest = time.perf_counter()
    for name, prompt in zip(counts, prompts, strict=True):
        engine.add_request(name, {"type": "token", "prompt_token_ids": prompt}, options)
    first_us, steps_us = 0.0, []
    while engine.has_unfinished_requests():
        if not (outputs := engine.step()):
            continue
        now = time.perf_counter()
        first_us = first_us or 1e6 * (now - began)
        if len(outputs) == len(prompts) and all(counts.values()):
            steps_us.append(1e6 * (now - latest))
        latest = now
        for output in outputs:
            counts[output.request_id] += len(output.outputs[0].token_ids)
    if set(counts.values()) != {new_tokens}:
        raise RuntimeError(f"The requests got {sorted(set(counts.values()))} tokens, not {new_tokens}.")
    return first_us, steps_us


def measure(engine: Any, vocabulary: int, job: Json) -> Json:
    """A job of one new token times its prompt, and any other its steps."""
    ids = random.Random(0)

    def run(new_tokens: int) -> tuple[float, list[float]]:
        prompts = [ids.choices(range(vocabulary // 2), k=job["prompt_length"]) for _ in range(job["requests"])]
        return generate(engine, prompts, new_tokens)

    run(min(job["new_tokens"], 8))  # Triton compiles for new sizes.
    if job["new_tokens"] == 1:
        return {"us": statistics.median(run(1)[0] for _ in range(FIRST_TOKENS))}
    steps_us = run(job["new_tokens"])[1]
    if 2 * len(steps_us) < job["new_tokens"]:
        raise RuntimeError(f"Only {len(steps_us)} steps had all {job['requests']} requests.")
    return {"us": statistics.median(steps_us), "steps": len(steps_us)}


def reports(config: Json, jobs: list[Json]) -> Iterator[Json]:
    if importlib.util.find_spec("vllm") is None:
        yield {"missing": f"{sys.executable} has no vLLM. See --vllm-python."}
        return
    import vllm

    engine = start(config, jobs)
    try:
        generate(engine, [[0, 1]], 2)
        used = engine.vllm_config
        settings = {
            "async_scheduling": used.scheduler_config.async_scheduling,
            "cuda_graphs": str(used.compilation_config.cudagraph_mode),
        }
        yield {"version": vllm.__version__}
        sys.stdin.read()
        for job in jobs:
            try:
                yield {"job": job} | measure(engine, config["vocab_size"], job) | settings
            except Exception as error:
                yield {"job": job, "error": f"{type(error).__name__}: {error}"}
    finally:
        engine.engine_core.shutdown()


def main() -> None:
    # An orderly exit takes the engine's process along.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("It was told to end."))
    with os.fdopen(os.dup(1), "w") as output, tempfile.TemporaryDirectory() as folder:
        os.dup2(2, 1)  # vLLM logs to standard output.
        os.environ.update(ENVIRONMENT, EVERKERNEL_VLLM_STORE=f"{folder}/store")
        for report in reports(**json.loads(sys.argv[1])):
            print(json.dumps(report), file=output, flush=True)


if __name__ == "__main__":
    main()
