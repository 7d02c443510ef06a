"""The log-probabilities of a prompt, against those of transformers."""

import random

import everkernel as ek
import numpy as np
import pytest
import torch
from logit_errors import assert_within_twice, reference_logits

LENGTH = 300
TOP = 5


@pytest.mark.parametrize("options", [{}, {"chunk_tokens": 32}, {"chunk_tokens": 512}], ids=str)
def test_prompt_scores_agree_with_transformers(runtime, saved_tiny_model, options):
    model = ek.Model.load(runtime, saved_tiny_model)
    prompt = random.Random(1).choices(range(model.info.vocabulary), k=LENGTH)
    exact, theirs = (
        torch.from_numpy(reference_logits(saved_tiny_model, dtype, prompt[:-1], 0, "cpu")).log_softmax(1).numpy()
        for dtype in (torch.float32, torch.bfloat16)
    )

    decoder = ek.Decoder(model, cache_tokens=1024, **options)
    request = decoder.generate(prompt[:200], max_tokens=0, score_prompt=True, top_count=TOP)
    request.wait()
    rest = request.fork(prompt[200:], max_tokens=1, score_prompt=True, top_count=TOP, temperature=2)
    rest.wait()
    scores = request.prompt_scores() + rest.prompt_scores()
    assert decoder.statistics().rows == LENGTH + 1

    assert [score.id for score in scores] == prompt[1:]
    columns = np.array([[score.id, *(token for token, _ in score.top)] for score in scores])
    ours = np.array([[score.log_probability, *(value for _, value in score.top)] for score in scores])
    assert ours.shape == (LENGTH - 1, 1 + TOP)
    assert_within_twice(ours, *(np.take_along_axis(table, columns, 1) for table in (theirs, exact)))
    # The listed tokens are the best: their values are those of the first ranks.
    assert_within_twice(ours[:, 1:], *(-np.sort(-table)[:, :TOP] for table in (theirs, exact)))
