"""Judges logits by those of transformers: ours may be twice as far from its fp32 ones as its 16-bit ones are."""

import numpy as np
import torch
from random_llama import model_class
from transformers import AutoConfig


def reference_model(folder, dtype, torch_device):
    # Loaded anew for each type: converting a loaded model would round RoPE's frequencies, and flatter our error.
    config = AutoConfig.from_pretrained(folder)
    # PyTorch's fused attention has no cap on scores, and transformers then leaves it out.
    options = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}
    return model_class(config).from_pretrained(folder, dtype=dtype, **options).to(torch_device)


def reference_logits(folder, dtype, ids, rows, torch_device):
    model = reference_model(folder, dtype, torch_device)
    with torch.no_grad():
        return model(torch.tensor([ids], device=torch_device), logits_to_keep=rows).logits[0].float().cpu().numpy()


def errors(logits, exact):
    """The largest and the root-mean-square difference. Both are NaN if any logit is."""
    difference = np.abs(logits.astype(np.float64) - exact)
    return difference.max(), np.sqrt(np.mean(difference**2))


def assert_within_twice(ours, theirs, exact):
    (our_max, our_rms), (their_max, their_rms) = errors(ours, exact), errors(theirs, exact)
    print(f"everkernel: max {our_max:.4g}, rms {our_rms:.4g}; transformers: max {their_max:.4g}, rms {their_rms:.4g}")
    assert their_rms < 0.1 * exact.std(), "The model amplifies rounding so much that the bound would mean nothing."
    assert our_max <= 2 * their_max
    assert our_rms <= 2 * their_rms
