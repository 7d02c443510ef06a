"""Checkpoints with random weights, written by transformers."""

import itertools
import re

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, LlamaConfig
from transformers.pytorch_utils import Conv1D


def model_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def random_model(config, dtype=torch.bfloat16, torch_device="cpu"):
    """Every weight matters to the logits, which is not so with transformers' own initialisation.

    That one has zero biases, unit norms, and scores so small that attention is an average, whatever RoPE does.
    """
    torch.manual_seed(0)
    with torch.device(torch_device):
        model = model_class(config).from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            module = model.get_submodule(name.rpartition(".")[0])
            if name.endswith("bias"):
                weight.normal_(std=0.3)
            elif name.endswith("A_log"):
                # Some heads of a DeltaNet forget at once, and some remember through a whole test.
                weight.copy_(torch.linspace(-5, 1, len(weight)))
            elif weight.dim() == 1:
                is_less_one = re.fullmatch(r"Gemma[23].*|Qwen3_5(Moe)?RMSNorm", type(module).__name__) is not None
                weight.uniform_(0.5, 1.5).sub_(int(is_less_one))
            elif weight.dim() == 3:
                weight.normal_(std=weight.shape[2] ** -0.5)
            else:
                deviation = weight.shape[0 if isinstance(module, Conv1D) else 1] ** -0.5
                weight.normal_(std=deviation)
                # PyTorch's draws in bf16 have so many zeros that the matrix would not be compressed, as real ones are.
                weight.masked_fill_(weight == 0, deviation / 64)
    return model


def save_random_llama(folder, *, dtype=torch.bfloat16, shard_size="50GB", torch_device="cpu", **config):
    random_model(LlamaConfig(**config), dtype, torch_device).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def save_cycling_llama(folder, cycle):
    """Each token is one ASCII character, and the model answers each of `cycle` with the next."""
    shape = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = random_model(LlamaConfig(vocab_size=128, bos_token_id=None, eos_token_id=None, **shape))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
                weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(128))
        for given, answer in itertools.pairwise(cycle):
            model.lm_head.weight[ord(answer), ord(given)] = 1
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
