"""Quantised checkpoints against transformers, which is given the weights that each format's makers read back.

EVERKERNEL_QUANTIZERS names the folder that tests/run.sh installs their packages into, by default build/quantizers.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import quantizers
import torch
from logit_errors import assert_within_twice, reference_logits
from perplexity import measure, text_ids

IDS = [(7 + 29 * i) % 96 for i in range(41)]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    subprocess.run([sys.executable, quantizers.__file__, root], cwd=root, check=True, timeout=600)
    return root


def describe(decode_sample, folder, *options):
    command = [decode_sample, "--model", folder, "--device", "cpu", "--new-tokens", "1", "--json", *options]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)


@pytest.mark.parametrize("case", quantizers.CASES)
def test_a_published_format_agrees_with_its_makers(case, device, packed, perplexity_sample):
    if not (packed / case).exists():
        pytest.skip(f"{quantizers.CASES[case][0]} is not in {quantizers.PACKAGES}.")
    _, ours = measure(perplexity_sample, packed / case, IDS, "--device", device, "--rows", "32,1")
    # These models compute in fp16, whose error is an eighth of bf16's, and so leaves little room for a misread weight.
    exact, theirs = (
        reference_logits(packed / f"{case}-dense", dtype, IDS[:-1], len(IDS) - 1, "cpu")
        for dtype in (torch.float32, torch.float16)
    )
    assert_within_twice(ours, theirs, exact)


def test_the_decode_sample_reports_the_format_and_its_size(packed, decode_sample):
    dense, int4 = (
        describe(decode_sample, packed / "transformers_fp8_block-dense", *options)
        for options in (["--compress", "off"], ["--compress", "off", "--quantize", "int4"])
    )
    assert (dense["quantization"], int4["quantization"]) == ("none", "int4")
    layer_weights = 4 * 256 * 128 + 3 * 256 * 384
    assert dense["weight_bytes"] - int4["weight_bytes"] == layer_weights * (2 - 0.5 - 3 / 128)


def test_quantising_while_loading_costs_little_perplexity(gpu, real_checkpoint, perplexity_sample):
    ids = text_ids(real_checkpoint)

    def perplexity(kind):
        return measure(perplexity_sample, real_checkpoint, ids, "--device", gpu, "--quantize", kind)[0]

    # Nearly all of the time goes to compiling a kernel for each.
    with ThreadPoolExecutor() as pool:
        plain, fp8, int4 = pool.map(perplexity, ["none", "fp8", "int4"])
    assert plain not in (fp8, int4)
    assert fp8 < 1.03 * plain
    assert int4 < 1.45 * plain
