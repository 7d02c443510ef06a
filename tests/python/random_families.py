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
PLAIN = SHAPE | {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL
PHI = {key: value for key, value in PLAIN.items() if key != "head_dim"}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0], "long_factor": [9.0] * 6}
PHI_LONG = PHI | {"max_position_embeddings": 8192, "original_max_position_embeddings": 256}
CAPS = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.22, "attention_multiplier": 0.1, "logits_scaling": 6.0}
SLIDING = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GROWING = YARN | {"rope_theta": 1e3, "original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.5}
MINISTRAL = PLAIN | {"max_position_embeddings": 160, "rope_parameters": GROWING | {"factor": 5.0}}
THREE_AXES = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "deepstack_visual_indexes": []}
LFM2 = PHI | {"norm_eps": 1e-3, "block_multiple_of": 16, "layer_types": ["conv", "full_attention", "conv"]}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 16}
QWEN3_5 = PLAIN | DELTA | {"full_attention_interval": 2, "attention_bias": True}
# The published sizes of heads, and a RoPE that is scaled as well as partial.
QWEN3_5_HEADS = PLAIN | {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_attention_heads": 4,
    "head_dim": 256,
    "rope_parameters": YARN | {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}

CONFIGS = {
    "llama": ("llama", SHAPE | {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3 | ORIGINAL}),
    "mistral": ("mistral", SHAPE | {"sliding_window": 21, "rope_theta": 1e3}),
    "qwen2": ("qwen2", SHAPE | {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 2}),
    "qwen3": ("qwen3", SHAPE | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}),
    "gemma3_text": ("gemma3_text", GEMMA | GEMMA_4 | CAPS | {"attention_bias": True}),
    "gemma3": ("gemma3", {"text_config": GEMMA | GEMMA_4, "vision_config": VISION}),
    "gemma2": ("gemma2", GEMMA | CAPS),
    "phi3": ("phi3", PHI | {"sliding_window": 21}),
    "phi3_longrope": ("phi3", PHI_LONG | {"num_attention_heads": 8, "rope_scaling": LONGROPE}),
    "phi4_mini": ("phi3", PHI_LONG | {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE}),
    "smollm3": ("smollm3", PLAIN | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21}),
    "olmo2": ("olmo2", PLAIN | {"attention_bias": True}),
    "olmo3": ("olmo3", PLAIN | SLIDING | {"rope_theta": 5e5, "rope_scaling": YARN}),
    "granite": ("granite", PLAIN | GRANITE | {"mlp_bias": True, "rms_norm_eps": 0.05}),
    "ministral3": ("ministral3", MINISTRAL),
    "mistral3": ("mistral3", {"text_config": MINISTRAL | {"model_type": "ministral3"}, "vision_config": VISION}),
    "qwen3_vl": ("qwen3_vl", {"text_config": PLAIN | {"rope_scaling": THREE_AXES}, "vision_config": QWEN_VISION}),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5 | {"linear_conv_kernel_dim": 3}),
    "qwen3_5": ("qwen3_5", {"text_config": QWEN3_5_HEADS, "vision_config": QWEN_VISION}),
    "lfm2": ("lfm2", LFM2),
    "lfm2_options": ("lfm2", LFM2 | {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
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
