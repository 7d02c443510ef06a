"""Llama checkpoints with random weights, written by transformers."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig


def save_random_llama(folder, *, dtype=torch.bfloat16, shard_size="50GB", torch_device="cpu", **config):
    """Every weight matters to the logits, which is not so with transformers' own initialisation.

    That one has zero biases, unit norms, and scores so small that attention is an average, whatever RoPE does.
    """
    torch.manual_seed(0)
    with torch.device(torch_device):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=dtype)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
            elif name.endswith("bias"):
                weight.normal_(std=0.3)
            else:
                weight.normal_(std=weight.shape[1] ** -0.5)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder
