"""The decode sample's logits against those of transformers. `pytest -rP` shows the errors."""

import json
import random
import subprocess

import numpy as np
import pytest
import random_families
import torch
from logit_errors import assert_within_twice, reference_logits
from random_llama import save_random_llama
from transformers import AutoTokenizer


def shape(hidden, ffn, heads, kv_heads, head_dim, vocabulary, layers=2, tied=False, **more):
    return {
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 2048,
        **more,
    }


def llama3_rope(original_context, factor):
    scaling = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": original_context}
    return {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", "factor": factor, **scaling}}


# The checkpoint, the length of the prompt, and the number of new tokens.
AWKWARD = {
    "tied_one_token_prompt": (shape(72, 200, 3, 1, 24, 257, tied=True), 1, 70),
    "fp16_biases": (shape(120, 88, 5, 5, 32, 1001, dtype=torch.float16, attention_bias=True, mlp_bias=True), 33, 12),
    "fp32_sharded": (shape(168, 264, 21, 3, 16, 515, layers=3, dtype=torch.float32, shard_size="300KB"), 63, 12),
    "llama3_rope_wide_heads": (shape(88, 1048, 2, 1, 128, 4099, rms_norm_eps=1e-3, **llama3_rope(64, 8.0)), 127, 12),
    "long_context": (shape(216, 152, 9, 3, 64, 333, tied=True, rope_theta=100000.0), 1085, 12),
}
LLAMA_3_2_1B = shape(2048, 8192, 32, 8, 64, 128256, layers=16, tied=True, max_position_embeddings=131072)


@pytest.fixture
def check(decode_sample, tmp_path):
    """Decodes greedily, has transformers read the same tokens, and compares the logits. Returns the tokens."""

    def run(folder, device, prompt, new_tokens, torch_device="cpu"):
        dump = tmp_path / "logits"
        command = [decode_sample, "--model", folder, "--device", device, "--prompt-ids", ",".join(map(str, prompt))]
        command += ["--new-tokens", str(new_tokens), "--ignore-eos", "--dump-logits", dump, "--json"]
        report = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout
        tokens = json.loads(report)["tokens"]
        ours = np.fromfile(dump, dtype=np.float32).reshape(new_tokens, -1)
        exact, theirs = (
            reference_logits(folder, dtype, prompt + tokens[:-1], new_tokens, torch_device)
            for dtype in (torch.float32, torch.bfloat16)
        )
        assert ours.shape == exact.shape
        assert_within_twice(ours, theirs, exact)
        assert tokens == ours.argmax(axis=1).tolist()
        return tokens

    return run


def random_prompt(config, length):
    return random.Random(length).choices(range(config["vocab_size"]), k=length)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_shapes_agree_with_transformers(name, device, check, tmp_path):
    config, prompt_length, new_tokens = AWKWARD[name]
    check(save_random_llama(tmp_path / name, **config), device, random_prompt(config, prompt_length), new_tokens)


@pytest.mark.parametrize("name", ["gemma3", "gpt2"])
def test_decoder_agrees_with_transformers_on_the_families_least_like_llama(name, device, check, tmp_path):
    prompt = random_prompt({"vocab_size": random_families.VOCABULARY}, 90)
    check(random_families.save(name, tmp_path / name), device, prompt, random_families.LENGTH - len(prompt))


def test_llama_3_2_1b_shape_agrees_with_transformers(gpu, check, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("This build of PyTorch cannot use the GPU.")
    folder = save_random_llama(tmp_path / "model", torch_device="cuda", **LLAMA_3_2_1B, **llama3_rope(8192, 32.0))
    try:
        check(folder, gpu, random_prompt(LLAMA_3_2_1B, 32), 128, torch_device="cuda")
    finally:
        # pytest keeps the folders of its last runs, and this one has 2.5 GB.
        (folder / "model.safetensors").unlink()


def test_real_checkpoint_agrees_with_transformers(device, real_checkpoint, check):
    tokenizer = AutoTokenizer.from_pretrained(real_checkpoint)
    question = [{"role": "user", "content": "What is the capital of France, and what is it known for?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    answer = tokenizer.decode(check(real_checkpoint, device, prompt, 24))
    print(answer)
    assert "Paris" in answer


@pytest.mark.parametrize("fault", [np.nan, np.inf, 0.03])
def test_one_wrong_logit_fails_the_comparison(fault):
    exact = np.linspace(-3, 3, 1000, dtype=np.float32)
    ours = exact.copy()
    ours[500] += fault
    with pytest.raises(AssertionError):
        assert_within_twice(ours, exact + 0.01, exact)
