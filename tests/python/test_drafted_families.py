"""Drafts change no bit of the logits, whatever kinds of block the target has."""

import functools

import everkernel as ek
import numpy as np
import pytest
import random_experts
import random_families
import test_gemma4_oracle as gemma4

SAVERS = {
    "gpt2": functools.partial(random_families.save, "gpt2"),
    "lfm2": functools.partial(random_families.save, "lfm2"),
    "qwen3_5_moe": functools.partial(random_experts.save, "qwen3_5_moe"),
    "gpt_oss": functools.partial(random_experts.save, "gpt_oss"),
    "gemma4_26b": functools.partial(gemma4.save, "26b_a4b"),
    "gemma4_e2b": functools.partial(gemma4.save, "e2b"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_model_that_drafts_for_itself_keeps_its_bits(name, runtime, tmp_path):
    folder = SAVERS[name](tmp_path / "model")
    model = ek.Model.load(runtime, folder, draft=folder, draft_quantize="none")

    def logits_with(draft_tokens):
        decoder = ek.Decoder(model, max_running=1, chunk_tokens=32, cache_tokens=128, draft_tokens=draft_tokens)
        request = decoder.generate(
            range(1, 28), max_tokens=25, temperature=1, seed=1, ignore_eos=True, keep_logits=True
        )
        return np.stack([token.logits for token in request]), decoder.statistics().accepted

    (drafted, accepted), (plain, _) = logits_with(7), logits_with(0)
    assert np.array_equal(drafted, plain)
    assert accepted >= 14
