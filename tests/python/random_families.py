"""A small model of each family, with the settings that set it apart."""

import json

import torch
from random_llama import random_model
from transformers import AutoConfig

VOCABULARY = 211
LENGTH = 130

SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 8.0}
GEMMA = SHAPE | {"sliding_window": 21, "query_pre_attn_scalar": 48}
GEMMA_4 = {"sliding_window_pattern": 2, "rope_theta": 5e4, "rope_local_base_freq": 300.0, "rope_scaling": LINEAR}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
GPT2 = {"n_embd": 96, "n_layer": 3, "n_head": 3, "n_positions": LENGTH, "vocab_size": VOCABULARY}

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
