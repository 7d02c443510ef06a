"""A PyTorch program shares its GPU with the resident kernel.

EVERKERNEL_ROUNDS sets the number of rounds, by default 2000.
"""

import os

import everkernel as ek
import numpy as np
import torch

KEYS, STEPS, NEW_TOKENS = 50_000, 8, 4


def test_torchs_kernels_alternate_with_decoding_and_sorting(gpu, saved_tiny_model):
    runtime = ek.Runtime(device=gpu)
    scratch_bytes = ek.sort_scratch_bytes(KEYS, np.float32, np.int64)

    def sort(keys):
        """On tensors that nobody else keeps, so the allocator would hand them on if the command did not."""
        ours = torch.empty_like(keys), torch.empty_like(keys, dtype=torch.int64)
        return ours, ek.argsort(
            keys.clone(), *ours, scratch=torch.empty(scratch_bytes, dtype=torch.uint8, device="cuda")
        )

    def decode(seed):
        return decoder.generate([seed, 7, 9], max_tokens=NEW_TOKENS, temperature=1.0, seed=seed)

    runtime.prepare(sort(torch.zeros(KEYS, device="cuda"))[1])
    decoder = ek.Decoder(ek.Model.load(runtime, saved_tiny_model), share_prefixes=False, chunk_tokens=32)
    expected = [[token.id for token in decode(seed)] for seed in range(STEPS)]
    assert len({tuple(answer) for answer in expected}) > 1
    streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    weights = torch.randn(1024, 1024, device="cuda") / 32
    torch.cuda.synchronize()

    for turn in range(int(os.environ.get("EVERKERNEL_ROUNDS", 2000))):
        with torch.cuda.stream(stream := streams[turn % len(streams)]):
            request = decode(turn % STEPS)
            tokens = [request.next().id]
            # These products take longer than the submit, so a sort that did not wait for them would be seen.
            keys = (torch.randn(1024, 1024, device="cuda") @ weights @ weights @ weights).flatten()[: KEYS - turn % 999]
            (sorted_keys, indices), task = sort(keys)
            runtime.submit(task, after=stream)
            del task
            runtime.run_before(stream)
            ours = sorted_keys.clone(), indices.clone()
            theirs = keys.sort(stable=True)
            if turn % 2 == 0:
                torch.cuda.synchronize()
            if turn % 5 < 2:
                torch.cuda.empty_cache()
            tokens += [token.id for token in request]
            assert torch.equal(ours[0], theirs.values), turn
            assert torch.equal(ours[1], theirs.indices), turn
            assert tokens == expected[turn % STEPS], turn
    assert torch.cuda.memory_allocated() < 256 << 20
