"""Steps a Decoder's requests together, and judges their logits by those of transformers."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import everkernel as ek
import numpy as np
import torch
from logit_errors import assert_within_twice, reference_model
from numpy.typing import NDArray

Answers: TypeAlias = dict[ek.Request, list[ek.Token]]


class Oracle:
    def __init__(self, folder: Path, torch_device: str) -> None:
        self._models = [reference_model(folder, dtype, torch_device) for dtype in (torch.float32, torch.bfloat16)]
        self._device = torch_device
        self._random = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(range(self._models[0].config.vocab_size), k=length)

    def lengths(self, total: int, count: int) -> list[int]:
        cuts = [0, *sorted(self._random.sample(range(1, total), count - 1)), total]
        return [end - start for start, end in itertools.pairwise(cuts)]

    def check(self, case: str, answers: Answers) -> None:
        """Each request ends with its tokens in `answers`, whose logits are compared."""

        def size(request: ek.Request) -> int:
            return request.length().bit_length()

        ordered = sorted(answers, key=size)
        batches = [list(batch) for _, batch in itertools.groupby(ordered, size)]
        exact, theirs = (
            np.concatenate([rows for batch in batches for rows in self._logits(model, batch, answers)])
            for model in self._models
        )
        ours = np.stack([token.logits for request in ordered for token in answers[request]])
        print(case, end=": ")
        assert ours.shape == exact.shape
        assert_within_twice(ours, theirs, exact)
        assert [token.id for request in ordered for token in answers[request]] == ours.argmax(axis=1).tolist()

    def _logits(
        self, model: torch.nn.Module, batch: list[ek.Request], answers: Answers
    ) -> Iterator[NDArray[np.float32]]:
        inputs = [torch.tensor(request.tokens()[:-1]) for request in batch]
        # No token sees the padding, which comes after it.
        padded = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True).to(self._device)
        with torch.no_grad():
            logits = model(padded, use_cache=False).logits
        for request, ids, rows in zip(batch, inputs, logits, strict=True):
            yield rows[len(ids) - len(answers[request]) : len(ids)].float().cpu().numpy()


def finish(decoder: ek.Decoder, answers: Answers) -> tuple[int, int]:
    """Reads all tokens into `answers`, and returns how many steps and rows that took."""
    before = decoder.statistics()
    for request, tokens in answers.items():
        tokens.extend(request)
    after = decoder.statistics()
    return after.steps - before.steps, after.rows - before.rows


def go_on(decoder: ek.Decoder, answers: Answers, steps: int) -> None:
    for request in answers:
        request.extend([], max_tokens=steps, ignore_eos=True, keep_logits=True)
    assert finish(decoder, answers) == (steps, steps * len(answers))
