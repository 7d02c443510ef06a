"""A Decoder's logits against those of transformers, in every Program and on both sides of each boundary between them.

A model's Programs share one kernel, so one test goes through them all. `pytest -rP` shows each case's errors.
"""

from collections.abc import Sequence
from pathlib import Path

import everkernel as ek
import pytest
import torch
from decoder_oracle import Answers, Oracle, finish, go_on
from random_llama import save_random_llama

# As in runtime/decode/runner/step_shapes.hpp: the Programs' rows, and how many of those can have logits.
WIDTHS = (1, 8, 16, 32, 64, 128, 256, 512, 2048, 8192)
LOGIT_ROWS = (0, 8, 32, 256)
MOST_RUNNING = 256
# From this position on, a step of up to 32 requests takes the Program that splits contexts among SMs.
LONG_CONTEXT = 512
BUSY_CHUNK = 128
CACHE_TOKENS = 16384


def sides(limits: Sequence[int]) -> tuple[list[int], list[int]]:
    """The least and the most that each of the ascending `limits` is for."""
    return [limits[0], *(limit + 1 for limit in limits[:-1])], list(limits)


def check_decoding(decoder: ek.Decoder, oracle: Oracle) -> None:
    """Each request has one row. The first one's context becomes a long one on the way."""
    for count in sorted({count for side in sides(WIDTHS) for count in side if count <= MOST_RUNNING}):
        lengths = [LONG_CONTEXT - 1, *oracle.lengths(12 * count, count)[1:]]
        answers = {decoder.generate(oracle.prompt(length), max_tokens=0): [] for length in lengths}
        finish(decoder, answers)
        go_on(decoder, answers, 4)
        oracle.check(f"{count} requests", answers)


def check_prompts(decoder: ek.Decoder, oracle: Oracle) -> None:
    """Fills each Program as little and as much as can be. The next step shows what the other rows left in the cache."""
    for widths, logit_rows in zip(sides(WIDTHS), sides(LOGIT_ROWS), strict=True):
        for rows in widths:
            together: Answers = {}
            # If all rows had logits, it would be a step of `check_decoding`.
            for asking in sorted({min(each, rows - 1) for each in logit_rows}):
                lengths = oracle.lengths(rows, max(asking, 1 + rows // 64))
                answers = {
                    decoder.generate(oracle.prompt(length), max_tokens=int(i < asking), keep_logits=True): []
                    for i, length in enumerate(lengths)
                }
                assert finish(decoder, answers) == (1, rows)
                go_on(decoder, answers, 2)
                together |= answers
            oracle.check(f"{rows} rows of prompts", together)


def check_chunks(decoder: ek.Decoder, oracle: Oracle, chunk: int) -> None:
    together: Answers = {}
    for length, steps in (chunk - 1, 1), (chunk, 1), (chunk + 1, 2), (2 * chunk, 2), (2 * chunk + 1, 3):
        answers = {decoder.generate(oracle.prompt(length), max_tokens=1, keep_logits=True): []}
        assert finish(decoder, answers) == (steps, length)
        go_on(decoder, answers, 2)
        together |= answers
    oracle.check(f"chunks of {chunk}", together)


def check_busy_chunks(decoder: ek.Decoder, oracle: Oracle) -> None:
    """A prompt arrives while another request generates, which takes one row of each chunk."""
    options = ek.RequestOptions(ignore_eos=True, keep_logits=True)
    together: Answers = {}
    for length in BUSY_CHUNK - 2, BUSY_CHUNK - 1, BUSY_CHUNK, 2 * BUSY_CHUNK - 2, 2 * BUSY_CHUNK - 1:
        running = decoder.generate(oracle.prompt(5), max_tokens=8, **options)
        answers = {running: [running.next()], decoder.generate(oracle.prompt(length), max_tokens=2, **options): []}
        before = decoder.statistics().rows
        decoder.step()
        assert decoder.statistics().rows - before == min(1 + length, BUSY_CHUNK)
        finish(decoder, answers)
        together |= answers
    oracle.check("chunks beside another request", together)


def check_all(model: ek.Model, oracle: Oracle, default_chunk: int) -> None:
    options = ek.DecoderOptions(cache_tokens=CACHE_TOKENS, share_prefixes=False)
    widest = ek.Decoder(model, max_running=MOST_RUNNING, chunk_tokens=WIDTHS[-1], **options)
    check_decoding(widest, oracle)
    check_prompts(widest, oracle)
    usual = ek.Decoder(model, busy_chunk_tokens=BUSY_CHUNK, **options)
    check_chunks(usual, oracle, default_chunk)
    check_busy_chunks(usual, oracle)


def is_compressed(model: ek.Model) -> bool:
    return 8 * model.info.weight_bytes < 15 * model.info.parameters


def test_every_program_agrees_with_transformers(runtime: ek.Runtime, device: str, saved_tiny_model: Path) -> None:
    chunk = 128 if device == "cpu" else 2048
    model = ek.Model.load(runtime, saved_tiny_model)
    assert is_compressed(model)
    check_all(model, Oracle(saved_tiny_model, "cpu"), chunk)


@pytest.mark.parametrize("compress", ["auto", "off"])
def test_every_program_of_a_wide_model_agrees_with_transformers(compress: str, gpu: str, tmp_path: Path) -> None:
    """No side of a matrix is below 3072, so 2 to 8 rows take the medium GEMM as they do in a large model."""
    if not torch.cuda.is_available():
        pytest.skip("This build of PyTorch cannot use the GPU.")
    sizes = {"hidden_size": 3072, "intermediate_size": 3200, "vocab_size": 3080, "max_position_embeddings": 8192}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 6}
    save_random_llama(tmp_path, torch_device="cuda", num_hidden_layers=2, **sizes, **heads)
    try:
        model = ek.Model.load(ek.Runtime(device=gpu), tmp_path, compress=compress)
        assert is_compressed(model) == (compress == "auto")
        check_all(model, Oracle(tmp_path, "cuda"), 2048)
    finally:
        # pytest keeps the folders of its last runs.
        (tmp_path / "model.safetensors").unlink()
