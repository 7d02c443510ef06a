"""Compressed weights give the logits of plain ones: bit for bit in steps of up to 32 rows, and closely beyond."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import everkernel as ek
import numpy as np
import pytest
import torch
from decoder_oracle import Answers, Oracle, finish, go_on
from numpy.typing import NDArray
from perplexity import text_ids
from random_llama import random_model
from transformers import LlamaConfig

EXACT_WIDTHS = range(1, 33)
WIDER = (33, 64, 65, 128)


@pytest.fixture(scope="module")
def planted(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Rows are long enough that a matrix with outlier columns still gains."""
    sizes = {"hidden_size": 128, "intermediate_size": 2104, "vocab_size": 515, "num_attention_heads": 2}
    model = random_model(LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, eos_token_id=None, **sizes))
    [layer], table = model.model.layers, model.model.embed_tokens.weight
    with torch.no_grad():
        # Each outlier row meets a column that undoes it, so both decide the logits.
        for neuron, factor in (7, 2.0**24), (40, 2.0**-24):
            layer.mlp.up_proj.weight[neuron] *= factor
            layer.mlp.down_proj.weight[:, neuron] /= factor
        for matrix in table, layer.self_attn.v_proj.weight, layer.mlp.gate_proj.weight:
            # Hundreds of exceptions in one tile.
            matrix[16:32, 64:] *= 2.0 ** -torch.randint(0, 40, (16, 64))
            for value in 0.0, -0.0, 2.0**-130:
                matrix.view(-1)[torch.randint(matrix.numel(), (4,))] = value
        pruned = layer.self_attn.o_proj.weight
        pruned[pruned.abs() < pruned.abs().median()] = 0
    folder = tmp_path_factory.mktemp("planted")
    model.save_pretrained(folder)
    return folder


def load(device: str, folder: Path, compress: str) -> ek.Decoder:
    # With a Runtime of its own, it has the kernel that other tests of this model compile too.
    model = ek.Model.load(ek.Runtime(device=device), folder, compress=compress)
    return ek.Decoder(model, max_running=128, cache_tokens=4096, share_prefixes=False)


def run_steps(decoder: ek.Decoder, text: Sequence[int], widths: Iterable[int]) -> Answers:
    """For each width, a step with a prompt of that length, then two with so many requests."""
    together: Answers = {}
    for rows in widths:
        for prompts, more in ([text[rows : 2 * rows]], 0), ([[token] for token in text[:rows]], 1):
            answers = {decoder.generate(prompt, max_tokens=1, keep_logits=True): [] for prompt in prompts}
            assert finish(decoder, answers) == (1, rows)
            if more:
                go_on(decoder, answers, more)
            together |= answers
    return together


def exact_logits(decoder: ek.Decoder, text: Sequence[int], widths: Iterable[int]) -> NDArray[np.uint32]:
    logits = np.stack([token.logits for tokens in run_steps(decoder, text, widths).values() for token in tokens])
    assert np.isfinite(logits).all()
    return logits.view(np.uint32)


def check(device: str, folder: Path, text: Sequence[int], exact: Sequence[int], wider: Sequence[int]) -> float:
    """Returns the share of the weights' memory that is left."""
    plain = load(device, folder, "off")
    expected = exact_logits(plain, text, exact)
    plain.model.runtime.park()
    compressed = load(device, folder, "always")
    assert np.array_equal(exact_logits(compressed, text, exact), expected)
    # At a real model's first position, transformers' error is so large that it would loosen the bound.
    last = {request: tokens[-1:] for request, tokens in run_steps(compressed, text, wider).items()}
    Oracle(folder, "cpu").check("wider steps", last)
    return compressed.model.info.weight_bytes / plain.model.info.weight_bytes


def test_real_weights_give_the_same_logits(device: str, real_checkpoint: Path) -> None:
    exact, wider = ((1, 2), (33,)) if device == "cpu" else (EXACT_WIDTHS, WIDER)
    assert check(device, real_checkpoint, text_ids(real_checkpoint), exact, wider) < 0.78


def test_outliers_and_a_pruned_matrix_give_the_same_logits(device: str, planted: Path) -> None:
    # It would be more if a matrix other than the pruned one had stayed plain.
    assert check(device, planted, range(2 * WIDER[-1]), EXACT_WIDTHS, WIDER) < 0.775


def test_compression_is_the_default_and_stays_within_what_inspect_tells(planted: Path) -> None:
    def sizes(info: ek.ModelInfo) -> NDArray[np.int64]:
        return np.array([info.weight_bytes, info.step_weight_bytes])

    def loaded(**options: str) -> NDArray[np.int64]:
        found = sizes(ek.Model.load(runtime, planted, **options).info)
        assert (found <= sizes(ek.Model.inspect(planted, **options))).all()
        return found

    runtime = ek.Runtime(device="cpu")
    assert (loaded() == loaded(compress="auto")).all()
    assert (loaded() < loaded(compress="off")).all()
    assert (loaded(compress="off") == sizes(ek.Model.inspect(planted, compress="off"))).all()
    assert (loaded(dtype="fp16") == loaded(dtype="fp16", compress="off")).all()
    # The table is not quantised, so it is compressed.
    assert (loaded(quantize="int4") < loaded(quantize="int4", compress="off")).all()


@pytest.mark.parametrize("given", ["on", "automatic", True])
def test_an_unknown_compression_is_refused_before_the_model_is_looked_for(given: object) -> None:
    with pytest.raises(ek.InvalidArgument, match=f"`compress` takes one of 'auto', 'off', 'always', not {given!r}"):
        ek.Model.load(ek.Runtime(device="cpu"), "nowhere", compress=given)
