"""Each family's logits against those of transformers. `pytest -rP` shows the errors."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from logit_errors import assert_within_twice, reference_logits
from perplexity import measure, text_ids
from random_llama import random_model
from transformers import AutoConfig

# A wide step, single rows and a narrow step take turns, and the second wide one is only partly filled.
ROWS = "70,1,1,1,13,1"
LENGTH = 130
IDS = random.Random(1).choices(range(211), k=LENGTH)

SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 211,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 8.0}
GEMMA = SHAPE | {"sliding_window": 21, "query_pre_attn_scalar": 48}
GEMMA_4 = {"sliding_window_pattern": 2, "rope_theta": 5e4, "rope_local_base_freq": 300.0, "rope_scaling": LINEAR}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
GPT2 = {"n_embd": 96, "n_layer": 3, "n_head": 3, "n_positions": LENGTH, "vocab_size": 211}

CONFIGS = {
    "llama": ("llama", SHAPE | {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3 | ORIGINAL}),
    "mistral": ("mistral", SHAPE | {"sliding_window": 21, "rope_theta": 1e3}),
    "qwen2": ("qwen2", SHAPE | {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 2}),
    "qwen3": ("qwen3", SHAPE | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}),
    "gemma3_text": ("gemma3_text", GEMMA | GEMMA_4 | {"attention_bias": True}),
    "gemma3": ("gemma3", {"text_config": GEMMA | GEMMA_4, "vision_config": VISION}),
    "gpt2": ("gpt2", GPT2),
    "gpt2_options": (
        "gpt2",
        GPT2 | {"n_inner": 200, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    ),
}


def save(name, folder, dtype=torch.bfloat16, **options):
    model_type, settings = CONFIGS[name]
    # transformers writes into the dictionaries that it is given.
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    random_model(config, dtype).save_pretrained(folder, **options)
    return folder


def rewrite_config(folder, name):
    """With only the settings that were given, under the names that transformers 4 wrote, and as Notepad saves."""
    model_type, settings = CONFIGS[name]
    text = json.dumps({"model_type": model_type, "torch_dtype": "bfloat16", **settings}, indent=2)
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")


def check(sample, folder, device):
    ours = measure(sample, folder, IDS, "--device", device, "--rows", ROWS)[1]
    exact, theirs = (reference_logits(folder, dtype, IDS[:-1], 0, "cpu") for dtype in (torch.float32, torch.bfloat16))
    assert ours.shape == exact.shape
    assert_within_twice(ours, theirs, exact)
    return ours


@pytest.mark.parametrize("name", CONFIGS)
def test_family_agrees_with_transformers_in_both_versions_of_its_config(name, device, perplexity_sample, tmp_path):
    ours = check(perplexity_sample, save(name, tmp_path), device)
    rewrite_config(tmp_path, name)
    assert np.array_equal(measure(perplexity_sample, tmp_path, IDS, "--device", device, "--rows", ROWS)[1], ours)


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


def test_the_guide_quotes_the_family_that_is_tested():
    root = Path(__file__).parents[2]
    source = (root / "tests/runtime/model/steered_llama.hpp").read_text()
    assert f"```cpp\n{source}```" in (root / "docs/families.md").read_text()
