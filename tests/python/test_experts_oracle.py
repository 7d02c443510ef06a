"""The families with experts against transformers. random_experts.py says how near ties are treated."""

import json
import textwrap
from pathlib import Path

import everkernel
import numpy as np
import pytest
import torch
from logit_errors import assert_within_twice, reference_logits
from perplexity import measure
from random_experts import CONFIGS, chosen_experts, draw_mxfp4, rewrite_config, save, text_without_ties

# A wide step, single rows, rows that are handed off and a narrow step take turns. The second wide one is partly filled.
ROWS = "40,1,1,8,1,13,3"
LENGTH = 90


def run(sample, folder, ids, device, *options):
    return measure(sample, folder, ids, "--device", device, "--rows", ROWS, *options)[1]


def check(sample, folder, device, dtype=torch.bfloat16, quantized=None):
    ids = text_without_ties(folder, LENGTH)
    # Or a wrong choice of transformers' own would widen the bound.
    assert torch.equal(chosen_experts(folder, dtype, [ids]), chosen_experts(folder, torch.float32, [ids]))
    ours = run(sample, quantized or folder, ids, device)
    exact, theirs = (reference_logits(folder, each, ids[:-1], 0, "cpu") for each in (torch.float32, dtype))
    assert ours.shape == exact.shape
    assert_within_twice(ours, theirs, exact)
    return ids, ours


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "gpt_oss"])
def test_family_agrees_with_transformers_in_both_layouts(name, device, perplexity_sample, tmp_path):
    published = save(name, tmp_path / "published")
    ids, ours = check(perplexity_sample, published, device)
    stacked = save(name, tmp_path / "stacked", save_original_format=False)
    assert b"experts.gate_up_proj" not in (published / "model.safetensors").read_bytes()
    assert b"experts.gate_up_proj" in (stacked / "model.safetensors").read_bytes()
    rewrite_config(stacked, name)
    assert np.array_equal(run(perplexity_sample, stacked, ids, device), ours)


def test_gpt_oss_agrees_in_mxfp4_and_in_bf16(device, perplexity_sample, tmp_path):
    published, plain = save("gpt_oss", tmp_path / "published"), tmp_path / "plain"
    draw_mxfp4(published, plain)
    check(perplexity_sample, plain, device, quantized=published)
    check(perplexity_sample, plain, device)


def test_gpt_oss_keeps_its_codes_and_is_refused_where_it_would_differ(tmp_path):
    folder = save("gpt_oss", tmp_path / "published")
    draw_mxfp4(folder, tmp_path / "plain")
    info = everkernel.Model.inspect(folder)
    assert info.quantization == "mxfp4"
    assert info.parameters == everkernel.Model.inspect(tmp_path / "plain").parameters

    config = json.loads((folder / "config.json").read_text())
    for change, cause in [
        ({"swiglu_limit": 6}, "swiglu_limit"),
        ({"rope_parameters": None}, "rope_scaling"),
        ({"quantization_config": None}, "gate_up_proj_blocks"),
        ({"intermediate_size": 128}, "gate_up_proj_blocks"),
        ({"num_local_experts": 5}, "mlp.router"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(everkernel.CheckpointError, match=cause):
            everkernel.Model.inspect(folder)


def test_experts_agree_in_fp16(device, perplexity_sample, tmp_path):
    check(perplexity_sample, save("qwen3_moe", tmp_path, torch.float16), device, torch.float16)


def test_the_guide_quotes_the_example_that_is_tested():
    root = Path(__file__).parents[2]
    source = (root / "tests/kernels/experts/grouped_gemm_test.cpp").read_text()
    start = source.index("  const auto chosen =")
    example = textwrap.dedent(source[start : source.index("  runtime.submit", start)])
    assert f"```cpp\n{example}```" in (root / "docs/experts.md").read_text()
