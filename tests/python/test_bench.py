"""`everkernel bench`, and the options that it shares with `everkernel generate`."""

import json
import re

import everkernel as ek
import pytest
from safetensors.torch import load_file


def test_figures_belong_together(command, tiny_model, device):
    words = ["--model", tiny_model, "--device", device, "--prompt-length", 20, "--new-tokens", 8]
    report = json.loads(command.run("bench", *words, "--json")[0])
    assert 0 < report["median_us_per_token"] <= report["p99_us_per_token"]
    assert report["first_token_us"] > 0
    assert report["tokens_per_second"] == pytest.approx(1e6 / report["median_us_per_token"])
    assert report["efficiency"] == pytest.approx(report["floor_us"] / report["median_us_per_token"])
    # The weights, and 16-bit keys and values of two layers for the prompt and half of the answer.
    info = ek.Model.load(ek.Runtime(device="cpu"), tiny_model).info
    step_bytes = info.step_weight_bytes + 24 * 2 * 2 * 64 * 2
    assert report["floor_us"] * report["read_gb_per_second"] * 1e3 == pytest.approx(step_bytes)
    assert report["weight_bytes"] == info.weight_bytes
    weights = sum(tensor.numel() for path in tiny_model.glob("*.safetensors") for tensor in load_file(path).values())
    assert report["bits_per_weight"] == pytest.approx(8 * info.weight_bytes / weights)
    assert report["load_seconds"] > 0


def test_report_is_readable_and_the_trace_is_written(command, tiny_model, tmp_path):
    words = ["--model", tiny_model, "--device", "cpu", "--new-tokens", 4]
    output, errors = command.run("bench", *words, "--trace", tmp_path / "trace.json")
    assert re.search(r"speed +[\d.]+ tokens/s.*\nfirst token +[\d.]+ ms\nefficiency +[\d.]+%", output)
    assert re.search(r"weights +[\d.]+ GB, [\d.]+ bits each; loaded in [\d.]+ s", output)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert "Gemm" in errors


def test_too_long_a_run_is_refused_before_the_load(command):
    assert "more than the context" in command.refusal("bench", "--model", "smollm2-135m", "--new-tokens", 10**6)


def test_formats_reach_the_model_and_the_cache(command, tiny_model):
    model = ["--model", tiny_model, "--device", "cpu", "--compress", "off"]

    def step_bytes(*words):
        report = json.loads(command.run("bench", *model, "--new-tokens", 2, "--json", *words)[0])
        return report["floor_us"] * report["read_gb_per_second"]

    plain = step_bytes()
    assert step_bytes("--compress", "auto") < 0.85 * plain
    assert step_bytes("--kv-dtype", "int8") < 0.98 * plain
    assert step_bytes("--quantize", "int4") < 0.8 * plain
    words = [*model, "--cache-tokens", 1, "--page-size", 48, "x" * 100]
    assert "cache of 48" in command.refusal("generate", *words)


@pytest.mark.parametrize("words", [["generate", "x"], ["chat"], ["bench"], ["compile", "--architectures", "90"]])
def test_an_unknown_compression_is_refused(command, words):
    assert re.search(r"--compress: invalid choice: .*auto.*off", command.refusal(*words, "--compress", "on", status=2))


def test_speculation_changes_no_text(command, tiny_model, tmp_path):
    words = ["generate", "--model", tiny_model, "--device", "cpu", "--max-tokens", 60, "abcabcabc"]
    output, errors = command.run(*words, "--speculate", 4, "--trace", tmp_path / "trace.json")
    assert output == command.run(*words)[0]
    assert re.search(r"[1-9]\d* of \d+ drafted tokens right", errors)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
