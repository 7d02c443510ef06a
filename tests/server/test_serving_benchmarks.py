"""The programs in samples/benchmarks/serving, briefly."""

import json
import subprocess
import sys
from pathlib import Path


def run(*words):
    command = [sys.executable, "-m", "samples.benchmarks.serving", *map(str, words)]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert (ended.returncode, "Traceback" in ended.stderr) == (0, False), ended.stdout + ended.stderr
    return json.loads(ended.stdout)


def test_latency_compares_the_server_with_the_decoder_and_the_engine(scripted, device):
    report = run("latency", "--model", scripted, "--device", device, "--rounds", 2, "--new-tokens", 32)
    assert all(report[way]["first_token_us"] > 0 for way in ("decoder", "engine", "server"))
    assert report["token_over_bare_step"] == report["server"]["us_per_token"] / report["decoder"]["us_per_token"]


def test_64_clients_that_come_and_go_lose_no_answer_and_no_page(scripted, device):
    sizes = ["--new-tokens", 16, "--prompt-length", 64, "--cache-tokens", 1024]
    report = run("soak", "--model", scripted, "--device", device, "--seconds", 5, *sizes)
    assert (report["clients"], report["faults"], report["free_pages"]) == (64, [], report["pages"])
    assert min(report["answered"], report["left"], report["cached_tokens"], report["evicted_pages"]) > 0
    assert report["first_token_ms"]["p50"] > 0
