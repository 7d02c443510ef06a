"""Drafters agree with their makers' code: in their logits, and in how many of their tokens each cycle accepts."""

import copy
import random
import re

import everkernel as ek
import numpy as np
import pytest
import torch
from everkernel.text import Engine
from logit_errors import assert_within_twice, reference_model
from makers_drafters import DRAFTS, PACKAGES, Dflash, Mtp, Speculator, in_type
from random_families import save
from random_llama import random_model
from transformers import Qwen3Config

VOCABULARY = 120
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 12}
SCALED = {"target_layer_ids": [5, 0], "output_multiplier": 1.5, "final_logit_softcapping": 3}
DRAFTERS = {
    "dflash": Dflash,
    "dflash_sliding": lambda target: Dflash(target, SCALED, **SLIDING),
    "speculators_dflash": lambda target: Speculator(target, "dflash"),
    "speculators_dspark": lambda target: Speculator(target, "dspark", [t for t in range(VOCABULARY) if t % 5]),
    "mtp": Mtp,
}

KEEP = """
#include <everkernel/logits_row.hpp>
using namespace everkernel;
struct Keep {
  static __device__ void run(const Arguments& on, Tile) {
    const int width = on.logits.size() / on.rows.size();
    for (int row = 0; threadIdx.x == 0 && row < on.rows.size(); ++row) {
      if (on.rows[row].position < 0) continue;
      for (int i = 0; i < width; ++i) on.all[on.count[0] * width + i] = on.logits[row * width + i];
      on.all_rows[on.count[0]++] = on.rows[row];
    }
  }
};"""


class DraftLog:
    """Keeps every row of the drafter's logits, in their order."""

    def __init__(self, runtime, vocabulary):
        def on_cpu(on, tile):
            for row, logits in zip(on.rows, on.logits.reshape(len(on.rows), -1), strict=True):
                if row["position"] >= 0:
                    on.all_rows[on.count[0]], on.all.reshape(-1, vocabulary)[on.count[0]] = row, logits
                    on.count[0] += 1

        arguments = {"rows": ek.In(ek.LOGITS_ROW), "logits": ek.In("f4"), "count": ek.InOut("i4")}
        arguments |= {"all_rows": ek.InOut(ek.LOGITS_ROW), "all": ek.InOut("f4")}
        self._keep = ek.TaskType("Keep", source=KEEP, arguments=arguments, tiles=lambda *_: 1, cpu=on_cpu)
        self._runtime, self._vocabulary = runtime, vocabulary
        sizes = {"count": (1, "i4"), "all_rows": (1000, ek.LOGITS_ROW), "all": (1000 * vocabulary, "f4")}
        self._buffers = {name: runtime.allocate(*size) for name, size in sizes.items()}

    def __call__(self, graph, step):
        graph.add(self._keep(rows=step.rows, logits=step.logits, **self._buffers))

    def whole_drafts(self, tag):
        """The rows and the logits of each of that request's drafts that has the full length."""
        (count,), rows, logits = (self._runtime.download(buffer) for buffer in self._buffers.values())
        chosen = np.flatnonzero(rows[:count]["tag"] == tag)
        for draft in np.split(chosen, range(DRAFTS, len(chosen), DRAFTS)):
            if list(np.diff(rows[draft]["position"])) != [1] * (DRAFTS - 1):
                return
            yield rows[draft], logits.reshape(-1, self._vocabulary)[draft]


def save_target(folder, dtype=torch.bfloat16):
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = Qwen3Config(vocab_size=VOCABULARY, num_hidden_layers=6, head_dim=32, max_position_embeddings=256, **shape)
    random_model(config, dtype).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", autouse=True)
def _packages():
    assert PACKAGES.is_dir(), f"{PACKAGES} is missing: run tests/run.sh, or set EVERKERNEL_DRAFTERS."


@pytest.mark.parametrize("name", DRAFTERS)
def test_logits_agree_in_every_cycle_and_after_a_fork(name, runtime, tmp_path):
    folder = save("qwen3_5_text", tmp_path / "target") if name == "mtp" else save_target(tmp_path / "target")
    exact = DRAFTERS[name](reference_model(folder, torch.float32, "cpu"))
    rounded = copy.copy(exact)
    rounded.target, rounded.model = in_type(exact.target, torch.bfloat16), in_type(exact.model, torch.bfloat16)
    draft = exact.save(folder if name == "mtp" else tmp_path / "drafter")
    model = ek.Model.load(runtime, folder, draft=draft, draft_quantize="none")
    log = DraftLog(runtime, model.info.vocabulary)
    decoder = ek.Decoder(model, chunk_tokens=32, cache_tokens=256, draft_tokens=DRAFTS, before_drafting=log)

    # With so much noise, which the drafter shares, some drafts are right.
    options = {"max_tokens": 26, "temperature": 4, "ignore_eos": True}
    first = decoder.generate(random.Random(0).choices(range(VOCABULARY), k=41), tag=1, seed=1, **options)
    first.wait()
    second = first.fork([3], tag=2, seed=2, **options)
    second.wait()
    assert 10 < decoder.statistics().accepted < decoder.statistics().drafted - 10

    ours, theirs, truth = [], [], []
    for tag, request in ((1, first), (2, second)):
        for rows, logits in log.whole_drafts(tag):
            given = list(request.tokens()[: rows["position"][0]]), rows["previous_token"].tolist()
            ours.append(logits[:, getattr(exact, "known", slice(None))])
            with torch.no_grad():
                truth.append(exact.logits(*given).numpy())
                theirs.append(rounded.logits(*given).float().numpy())
    assert len(ours) >= 8
    assert_within_twice(np.stack(ours), np.stack(theirs), np.stack(truth))


def test_target_and_drafter_are_found_in_the_hugging_face_cache_by_their_ids(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    target, drafter = (tmp_path / f"models--owner--{name}/snapshots/abc" for name in ("target", "drafter"))
    Dflash(reference_model(save_target(target), torch.float32, "cpu")).save(drafter)
    for snapshot in target, drafter:
        (snapshot.parents[1] / "refs").mkdir()
        (snapshot.parents[1] / "refs/main").write_text("abc")
    for name, folder in ("drafter", drafter), ("target", target):
        info = ek.Model.inspect("owner/target", draft=f"owner/{name}")
        assert info == ek.Model.inspect(target, draft=folder)
        assert (info.name, info.drafter) == ("target", name)
    with pytest.raises(ek.CheckpointError, match=r"owner/other.*Hugging Face cache"):
        ek.Model.inspect(target, draft="owner/other")


def test_the_command_and_the_engine_draft_and_give_the_same_text(command, saved_tiny_model, device):
    words = [
        "generate",
        "--model",
        saved_tiny_model,
        "--device",
        device,
        "--max-tokens",
        20,
        "--seed",
        1,
        "--temperature",
        1,
    ]
    plain, _ = command.run(*words, "Hello")
    drafted, report = command.run(*words, "--draft", saved_tiny_model, "--draft-tokens", 3, "Hello")
    assert drafted == plain
    assert re.search(r"[1-9]\d* of \d+ draft", report), report
    assert "vocab" in command.refusal(*words, "--draft", "qwen3-8b-dflash", "Hello")

    with Engine.load(
        saved_tiny_model, runtime=ek.Runtime(device=device), draft=saved_tiny_model, draft_tokens=3
    ) as engine:
        assert engine.generate("Hello", max_tokens=20, seed=1, temperature=1).result().text == plain.removesuffix("\n")
        assert engine.decoder.statistics().accepted > 0


def fit(drafter, texts):
    """Until it knows a good part of the texts by heart, and not all."""
    with torch.no_grad():
        states = drafter.target(texts, output_hidden_states=True).hidden_states
    optimizer, draws = torch.optim.Adam(drafter.model.parameters(), 5e-3), random.Random(0)
    for _ in range(70):
        anchor = draws.randrange(4, texts.shape[1] - DRAFTS)
        logits = drafter.block_logits([each[:, :anchor] for each in states], texts[:, anchor])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.mT, texts[:, anchor + 1 : anchor + 1 + DRAFTS]).backward()
        optimizer.step()
    drafter.model = in_type(in_type(drafter.model, torch.float16), torch.float32)


def test_a_fitted_drafter_has_as_many_tokens_accepted_in_each_cycle_as_in_its_makers_loop(
    runtime, tmp_path, monkeypatch
):
    import dflash.model

    monkeypatch.setattr(dflash.model, "_cuda_time", float)
    folder = save_target(tmp_path / "target", torch.float16)
    target = reference_model(folder, torch.float32, "cpu").requires_grad_(False)
    prompts = torch.randint(VOCABULARY, (16, 4), generator=torch.Generator().manual_seed(0))
    drafter = Dflash(target)
    fit(drafter, target.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=26, do_sample=False))
    model = ek.Model.load(
        runtime, folder, draft=drafter.save(tmp_path / "drafter", torch.float16), draft_quantize="none"
    )
    decoder = ek.Decoder(model, cache_tokens=256, draft_tokens=DRAFTS)

    # The head gives the logits of both models. Where two are within rounding of each other, either token is right.
    margins = []
    target.lm_head.register_forward_hook(lambda _, __, logits: margins.append(-logits.topk(2).values.diff().max()))
    compared = []
    for prompt in prompts:
        margins.clear()
        theirs = dflash.model.dflash_generate(drafter.model, target, prompt[None], 24, None, return_stats=True)
        if min(margins) < 0.003:
            continue
        request, cycles = decoder.generate(prompt.tolist(), max_tokens=24, ignore_eos=True), []
        while decoder.step():
            cycles.append(len(list(iter(request.poll, None))))
        assert list(request.tokens()) == theirs.output_ids[0].tolist()
        # Near the end, their blocks are one row longer than ours.
        whole = int((np.cumsum([1, *theirs.acceptance_lengths]) + DRAFTS < 24).sum())
        assert cycles[1 : 1 + whole] == theirs.acceptance_lengths[:whole]
        compared += theirs.acceptance_lengths[:whole]
    assert len(compared) >= 15
    assert len(set(compared)) >= 4
