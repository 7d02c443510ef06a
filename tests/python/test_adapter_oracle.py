"""A model with a merged LoRA adapter against PEFT's, which keeps the two apart."""

import random
import shutil

import everkernel as ek
import numpy as np
import pytest
import torch
from logit_errors import assert_within_twice, errors
from peft import LoraConfig, PeftModel, get_peft_model
from perplexity import measure
from random_families import VOCABULARY, save
from transformers import AutoModelForCausalLM

IDS = random.Random(1).choices(range(VOCABULARY), k=20)
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 1, "v_proj": 20}}

ADAPTERS = {
    "plain": ("llama", {"target_modules": ["q_proj", "v_proj", "down_proj"], "bias": "all", **PATTERNS}),
    "dora_rslora": ("phi3", {"target_modules": "all-linear", "use_dora": True, "use_rslora": True}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "tied_embeddings": ("smollm3", {"target_modules": ["embed_tokens"]}),
    "tied_head": ("smollm3", {"target_modules": ["lm_head"]}),
    "kept_tied": ("smollm3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole_modules": ("smollm3", {"target_modules": ["up_proj"], "modules_to_save": ["embed_tokens", "norm"]}),
    "multimodal": ("gemma3", {"target_modules": ["q_proj", "o_proj"]}),
}


def save_adapter(base, folder, **settings):
    torch.manual_seed(1)
    # In 16 bits PEFT converts its own parameters, and loses the ties between them.
    plain = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(plain, LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return folder


def peft_logits(base, adapter, dtype):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    with torch.no_grad():
        return PeftModel.from_pretrained(model, adapter)(torch.tensor([IDS[:-1]])).logits[0].float().numpy()


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapter_agrees_with_peft_alone_and_beside_its_model(name, device, perplexity_sample, tmp_path):
    def our_logits(folder):
        return measure(perplexity_sample, folder, IDS, "--device", device, "--rows", 32)[1]

    family, settings = ADAPTERS[name]
    base = save(family, tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter", **settings)
    exact, theirs = (peft_logits(base, adapter, dtype) for dtype in (torch.float32, torch.bfloat16))
    ours = our_logits(adapter)
    assert_within_twice(ours, theirs, exact)
    assert errors(our_logits(base), exact)[1] > 4 * errors(theirs, exact)[1], "The adapter is too weak to show."
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    assert np.array_equal(our_logits(base), ours)


def test_adapter_finds_its_model_in_the_hugging_face_cache_or_is_given_one(tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--owner--tiny"
    base = save("llama", repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    adapter = save_adapter(base, tmp_path / "tuned", target_modules=["q_proj"])
    config = adapter / "adapter_config.json"
    config.write_text(config.read_text().replace(str(base), "owner/tiny"))

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    with pytest.raises(ek.CheckpointError, match="owner/tiny"):
        ek.Model.inspect(adapter)
    assert ek.Model.check_files(adapter).base == "owner/tiny"
    given = ek.Model.inspect(base, adapter=adapter)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    assert ek.Model.inspect(adapter) == given
    assert given.name == "tuned"
    shutil.copytree(adapter, tmp_path / "hub/models--owner--tuned/snapshots/abc")
    shutil.copytree(repository / "refs", tmp_path / "hub/models--owner--tuned/refs")
    assert ek.Model.inspect("owner/tuned") == given
