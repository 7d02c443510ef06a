"""Gemma 4's text models against transformers, with the published sizes of heads and all else shrunken."""

import json
import random
from pathlib import Path
from typing import Any

import everkernel as ek
import numpy as np
import pytest
import torch
from decoder_oracle import Oracle, finish
from logit_errors import assert_within_twice, reference_logits, reference_model
from perplexity import measure
from random_experts import chosen_experts, text_without_ties
from random_families import PLAIN, VISION, VOCABULARY
from random_llama import random_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

# A wide step, single rows, rows that are handed off and a narrow step take turns. The second wide one is partly filled.
ROWS = "40,1,1,8,1,13,3"
LENGTH = 90

TEXT = PLAIN | {"num_attention_heads": 4, "head_dim": 256, "sliding_window": 21, "final_logit_softcapping": 4.0}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 3, "moe_intermediate_size": 72}
# The sliding layer that the later ones share is not the first.
SHARING = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
OWN_EMBEDDINGS = {"hidden_size_per_layer_input": 40, "vocab_size_per_layer_input": VOCABULARY + 5, "pad_token_id": 3}
OPTIONS = {
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,  # Without effect, since the keys are not the values.
    "attention_bias": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 50.0,
            "partial_rotary_factor": 0.4,
            "factor": 3.0,
        },
    },
}
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "26b_a4b": (
        "gemma4",
        {
            "text_config": TEXT | KEYS_AS_VALUES | EXPERTS | {"hidden_size_per_layer_input": 0, "pad_token_id": 0},
            "vision_config": VISION | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 4},
        },
    ),
    "e2b": ("gemma4_text", TEXT | SHARING | OWN_EMBEDDINGS | {"num_key_value_heads": 1}),
    "12b": (
        "gemma4_unified",
        {
            "text_config": TEXT | KEYS_AS_VALUES | {"pad_token_id": 0},
            "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
        },
    ),
    "options": ("gemma4_unified_text", TEXT | SHARING | OPTIONS | {"tie_word_embeddings": False}),
}


def save(name: str, folder: Path) -> Path:
    model_type, settings = CONFIGS[name]
    model = random_model(AutoConfig.for_model(model_type, **json.loads(json.dumps(settings))))
    with torch.no_grad():
        for tensor_name, tensor in model.state_dict().items():
            if tensor_name.endswith("layer_scalar"):
                tensor.uniform_(0.5, 1.5)
            elif tensor_name.endswith("q_norm.weight"):
                tensor *= len(tensor) ** -0.5  # Nothing else scales the scores.
            elif tensor_name.endswith("router.scale"):
                tensor *= len(tensor) ** 0.5
            elif tensor_name.endswith("embed_tokens_per_layer.weight"):
                tensor *= 2
    model.save_pretrained(folder)
    return folder


def check(sample: Path, folder: Path, ids: list[int], device: str) -> Any:
    ours = measure(sample, folder, ids, "--device", device, "--rows", ROWS)[1]
    exact, theirs = (reference_logits(folder, each, ids[:-1], 0, "cpu") for each in (torch.float32, torch.bfloat16))
    assert ours.shape == exact.shape
    assert_within_twice(ours, theirs, exact)
    return ours


@pytest.mark.parametrize("name", CONFIGS)
def test_gemma4_agrees_with_transformers_in_both_versions_of_its_config(name, device, perplexity_sample, tmp_path):
    folder = save(name, tmp_path)
    ids = random.Random(1).choices(range(VOCABULARY), k=LENGTH)
    if name == "26b_a4b":
        ids = text_without_ties(folder, LENGTH)
        assert torch.equal(chosen_experts(folder, torch.bfloat16, [ids]), chosen_experts(folder, torch.float32, [ids]))
    ours = check(perplexity_sample, folder, ids, device)

    # The published configs have global_head_dim, where transformers now writes per_layer_config.
    assert "per_layer_config" in (folder / "config.json").read_text()
    model_type, settings = CONFIGS[name]
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "dtype": "bfloat16", **settings}))
    assert np.array_equal(measure(perplexity_sample, folder, ids, "--device", device, "--rows", ROWS)[1], ours)


def test_layers_that_share_keys_and_values_have_no_cache_and_pass_over_their_own_weights(tmp_path):
    folder = save("e2b", tmp_path)
    info = ek.Model.inspect(folder)
    assert (info.windows, info.kv_bytes_per_token) == ([21, 21, 0], 4 * (256 + 256 + 512))

    tensors = load_file(folder / "model.safetensors")
    for part in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.4.self_attn.{part}.weight"] = tensors[f"model.layers.1.self_attn.{part}.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    assert ek.Model.inspect(folder) == info


def test_a_decoder_forks_and_takes_embeddings_where_layers_share_pages_and_look_tokens_up(device, tmp_path):
    folder = save("e2b", tmp_path)
    runtime = ek.Runtime(device=device, sms=2)
    decoder = ek.Decoder(ek.Model.load(runtime, folder), max_running=4, chunk_tokens=40, cache_tokens=512)
    oracle = Oracle(folder, "cpu")
    options = {"max_tokens": 4, "ignore_eos": True, "keep_logits": True}

    answers = {decoder.generate(oracle.prompt(length), **options): [] for length in (45, 14)}
    finish(decoder, answers)
    oracle.check("two requests", answers)
    forks = {request.fork(): [] for request in answers}
    for fork in forks:
        fork.extend(oracle.prompt(3), **options)
    finish(decoder, forks)
    oracle.check("their forks", forks)

    # Like an image's rows in transformers, those that are no tokens get the padding token's own embeddings.
    ids, rows = torch.tensor([oracle.prompt(9)]), torch.randn(3, TEXT["hidden_size"])
    ids[0, 2:5] = OWN_EMBEDDINGS["pad_token_id"]

    def reference(dtype: torch.dtype) -> Any:
        model = reference_model(folder, dtype, "cpu")
        with torch.no_grad():
            embedded = model.model.embed_tokens(ids)
            embedded[0, 2:5] = rows
            own = model.model.get_per_layer_inputs(ids, None)
            return model(inputs_embeds=embedded, per_layer_inputs=own).logits[0, -1].float().numpy()

    mixed = ek.Input().add_ids(ids[0, :2].tolist()).add_embeddings(rows.numpy()).add_ids(ids[0, 5:].tolist())
    ours = decoder.generate(mixed, **options).next().logits
    assert_within_twice(ours, reference(torch.bfloat16), reference(torch.float32))
