"""The tokens that sampling keeps, against those that transformers' own processors keep.

The cases go through a file to tests/kernels/sampling/oracle_test.cpp, in the program that EVERKERNEL_TESTS names,
by default build/tests/everkernel_tests.
"""

import itertools
import math
import os
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as processors

IN_PROMPT = 0x80000000


@dataclass
class Case:
    name: str
    logits: np.ndarray
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    prompt: tuple = ()
    output: tuple = ()
    bias: dict | None = None
    banned: tuple = ()


def single(value):
    return float(np.float32(value))


def run_transformers(case):
    """The scores before the filters, and whether the filters keep each token."""
    ids = torch.tensor([[*case.prompt, *case.output]], dtype=torch.long)
    scores = torch.tensor(case.logits, dtype=torch.float32)[None]
    if case.bias:
        scores = processors.SequenceBiasLogitsProcessor({(id,): bias for id, bias in case.bias.items()})(ids, scores)
    scores = processors.RepetitionPenaltyLogitsProcessor(case.repetition_penalty)(ids, scores)
    scores = processors.SuppressTokensLogitsProcessor(case.banned)(ids, scores)

    filters = [processors.TemperatureLogitsWarper(single(case.temperature))]
    filters += [processors.TopKLogitsWarper(case.top_k)] if case.top_k else []
    filters += [processors.TopPLogitsWarper(case.top_p)] if case.top_p < 1 else []
    filters += [processors.MinPLogitsWarper(case.min_p)] if case.min_p else []
    # In float32 the border would depend on how PyTorch happens to round its sums.
    filtered = processors.LogitsProcessorList(filters)(ids, scores.double())
    return scores[0].numpy(), torch.isfinite(filtered[0]).numpy()


def array(values, dtype):
    values = np.asarray(values, dtype)
    return struct.pack("I", len(values)) + values.tobytes()


def encode(case):
    scores, is_kept = run_transformers(case)
    order = np.argsort(-scores, kind="stable")
    count = is_kept.sum()
    # Where top-p cuts through equal scores, torch.sort does not define which stay. everkernel keeps the lowest ids.
    assert np.array_equal(np.sort(scores[is_kept]), np.sort(scores[order[:count]]))

    size = len(scores)
    counts = np.bincount(np.array(case.output, int), minlength=size).astype(np.uint32)
    counts[list(case.prompt)] |= IN_PROMPT
    bias = np.zeros(size)
    bias[list(case.bias or ())] = list((case.bias or {}).values())
    allowed = np.ones(math.ceil(size / 32) * 32, bool)
    allowed[list(case.banned)] = False
    parameters = (case.temperature, case.top_k, case.top_p, case.min_p, case.repetition_penalty, 0, 0)
    return b"".join(
        [
            array(list(f"{case.name} {parameters}".encode()), np.uint8),
            array(case.logits, np.float32),
            struct.pack("Ifi5f", 1, *parameters),
            array(counts if counts.any() else [], np.uint32),
            array(bias if case.bias else [], np.float32),
            array(np.packbits(allowed, bitorder="little").view(np.uint32) if case.banned else [], np.uint32),
            array(np.sort(order[:count]), np.int32),
            array(order[count - 1 : count + 1], np.int32),
        ]
    )


def random_cases():
    random = np.random.default_rng(1)
    for number in range(200):
        size = 128256 if number % 25 == 0 else int(random.choice([2, 33, 1000, 5003]))
        logits = random.normal(0, random.choice([0.1, 1, 4]), size)
        if random.random() < 0.3:
            logits = torch.tensor(logits).bfloat16().float().numpy()
        case = Case(
            f"random {number}",
            logits,
            temperature=random.choice([0.3, 0.7, 1, 1.8]),
            top_k=int(random.choice([0, 0, 0, 1, 7, 50, 200, 900])),
            top_p=random.choice([1, 0.95, 0.9, random.random()]),
            min_p=random.choice([0, 0, 0.02, 0.3]),
        )
        if random.random() < 0.5:
            likely = np.argsort(-logits)[:100]
            case.repetition_penalty = float(random.choice([0.8, 1.1, 2]))
            case.prompt, case.output = tuple(random.choice(likely, 30)), tuple(random.choice(likely, 30))
            case.bias = {int(id): random.normal() for id in random.integers(0, size, 20)}
            case.banned = tuple(random.choice(size, size // 2, replace=False))
        yield case


def edge_cases():
    logits = {
        "one token": [0.5],
        "all equal": [-3.0] * 1024,
        "both zeros": [0.0, -0.0, -1.0, 0.0, -0.0],
        "two levels": [0.0, 1.0, 0.0] * 211,
        "mostly minus infinity": [-math.inf] * 500 + [1.0, 0.5, -math.inf, 0.0],
        "one towering": [0.0] * 99 + [80.0],
        "far from zero": 1e6 + np.arange(300) / 16,
        "extreme": [3e38, -3e38, 3e38, 0.0],
        "subnormal": np.arange(-8, 8) * 1e-44,
        "falling": -np.arange(4000) / 500,
    }
    settings = [
        {},
        {"top_k": 1},
        {"top_k": 2},
        {"top_k": 10**6},
        {"top_p": 0.0},
        {"top_p": 1e-9},
        {"top_p": 0.25},
        {"top_p": 0.99},
        {"min_p": 0.5},
        {"top_k": 300, "top_p": 0.77, "min_p": 0.2, "temperature": 0.5},
        {"top_k": 3, "temperature": 100.0},
        {"top_k": 3, "repetition_penalty": 1.5, "prompt": (0,), "output": (0, 0)},
    ]
    for (name, values), setting in itertools.product(logits.items(), settings):
        yield Case(name, np.array(values), **setting)


@pytest.mark.parametrize("cases", [random_cases, edge_cases])
def test_keeps_what_transformers_keeps(cases, device, tmp_path):
    program = Path(os.environ.get("EVERKERNEL_TESTS", Path(__file__).parents[2] / "build/tests/everkernel_tests"))
    assert program.is_file(), f"{program} is missing: run tests/run.sh, or set EVERKERNEL_TESTS."
    encoded = [encode(case) for case in cases()]
    (tmp_path / "cases").write_bytes(b"".join(encoded))
    run = subprocess.run(
        [program, f"--gtest_filter=On/SamplingOracle.*/{device}"],
        env={**os.environ, "EVERKERNEL_SAMPLING_CASES": str(tmp_path / "cases")},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    assert f"\n{len(encoded)} cases" in run.stdout
