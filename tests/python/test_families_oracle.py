"""Each family's logits against those of transformers. `pytest -rP` shows the errors."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from logit_errors import assert_within_twice, reference_logits
from perplexity import measure, text_ids
from random_families import CONFIGS, LENGTH, VOCABULARY, rewrite_config, save
from safetensors.torch import load_file, save_file

# A wide step, single rows, rows that are handed off and a narrow step take turns. The second wide one is partly filled.
ROWS = "70,1,1,8,1,13,1"
IDS = random.Random(1).choices(range(VOCABULARY), k=LENGTH)


def check(sample, folder, device, reference=None):
    ours = measure(sample, folder, IDS, "--device", device, "--rows", ROWS)[1]
    reference = reference or folder
    exact, theirs = (
        reference_logits(reference, dtype, IDS[:-1], 0, "cpu") for dtype in (torch.float32, torch.bfloat16)
    )
    assert ours.shape == exact.shape
    assert_within_twice(ours, theirs, exact)
    return ours


@pytest.mark.parametrize("name", CONFIGS)
def test_family_agrees_with_transformers_in_both_versions_of_its_config(name, device, perplexity_sample, tmp_path):
    ours = check(perplexity_sample, save(name, tmp_path), device)
    rewrite_config(tmp_path, name)
    assert np.array_equal(measure(perplexity_sample, tmp_path, IDS, "--device", device, "--rows", ROWS)[1], ours)


def test_a_quantised_delta_net_keeps_its_codes_beside_its_plain_rates(
    device, perplexity_sample, decode_sample, tmp_path
):
    dense, packed = save("qwen3_5_text", tmp_path / "dense"), tmp_path / "packed"
    weights, codes = load_file(dense / "model.safetensors"), {}
    for name in weights:
        if name.endswith(("in_proj_qkv.weight", "in_proj_z.weight")):
            # With a power of two for a scale, both checkpoints hold the same numbers.
            codes[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
            codes[name + "_scale"] = torch.tensor([1 / 64])
            weights[name] = codes[name].to(torch.bfloat16) / 64
    save_file(weights, dense / "model.safetensors", {"format": "pt"})
    shutil.copytree(dense, packed)
    save_file(weights | codes, packed / "model.safetensors")
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))

    check(perplexity_sample, packed, device, dense)
    command = [decode_sample, "--model", packed, "--device", "cpu", "--new-tokens", "1", "--json"]
    assert json.loads(subprocess.check_output(command, timeout=600))["quantization"] == "fp8"


def test_multimodal_gemma_agrees_in_fp16_under_its_newer_tensor_names(device, perplexity_sample, tmp_path):
    check(perplexity_sample, save("gemma3", tmp_path, torch.float16, save_original_format=False), device)


@pytest.mark.parametrize("checkpoint", ["real_checkpoint", "real_gpt2"])
def test_real_model_has_the_logits_and_perplexity_of_transformers(checkpoint, device, perplexity_sample, request):
    folder = request.getfixturevalue(checkpoint)
    ids = text_ids(folder)
    perplexity, ours = measure(perplexity_sample, folder, ids, "--device", device, "--rows", "128,1,1,1,13,1")
    exact = reference_logits(folder, torch.float32, ids[:-1], 0, "cpu")
    expected = torch.nn.functional.cross_entropy(torch.tensor(exact), torch.tensor(ids[1:])).exp().item()
    print(f"perplexity over {len(exact)} tokens: everkernel {perplexity:.4f}, transformers in fp32 {expected:.4f}")
    assert perplexity == pytest.approx(expected, rel=0.005)
    # Most CPUs take very long over bf16.
    few = 16
    assert_within_twice(ours[:few], reference_logits(folder, torch.bfloat16, ids[:few], 0, "cpu"), exact[:few])


def test_perplexity_starts_anew_in_each_passage(perplexity_sample, tmp_path):
    folder = save("llama", tmp_path)
    perplexity, logits = measure(perplexity_sample, folder, IDS[:21], "--device", "cpu", "--context", 10)
    assert np.array_equal(logits[9:], measure(perplexity_sample, folder, IDS[10:20], "--device", "cpu")[1])
    surprise = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(IDS[1:10] + IDS[11:20]))
    assert perplexity == pytest.approx(surprise.exp().item(), rel=1e-5)


def test_the_guides_quote_the_family_and_the_block_that_are_tested():
    root = Path(__file__).parents[2]
    source = (root / "tests/runtime/model/steered_llama.hpp").read_text()
    assert f"```cpp\n{source}```" in (root / "docs/families.md").read_text()
    source = (root / "runtime/model/blocks/short_convolution.hpp").read_text()
    block = source[source.index("struct ShortConvolutionBlock") : source.index("\n}  // namespace")]
    assert f"```cpp\n{block}```" in (root / "docs/blocks.md").read_text()
