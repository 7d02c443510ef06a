"""The benchmark of drafters on a tiny model. It shows that the program works, and nothing about speed."""

import argparse
import importlib.util
import json
from pathlib import Path

import pytest

spec = importlib.util.spec_from_file_location("drafts", Path(__file__).parents[2] / "samples/benchmarks/drafts.py")
drafts = importlib.util.module_from_spec(spec)
spec.loader.exec_module(drafts)


def measure(model, draft):
    options = {"draft_tokens": [3], "prompts": 2, "new_tokens": 9, "temperature": 4}
    return drafts.measure(argparse.Namespace(model=model, draft=draft, **options))


def test_a_model_that_drafts_for_itself_gets_several_tokens_a_cycle(saved_tiny_model):
    rows = measure(saved_tiny_model, saved_tiny_model)["rows"]
    cycles = {(row["kind"], row["draft_tokens"]): row["tokens_per_cycle"] for row in rows}
    assert list(cycles) == [(kind, length) for length in (0, 3, None) for kind in ("chat", "code")]
    for kind in "chat", "code":
        assert cycles[kind, 0] == 1
        assert 2 < cycles[kind, 3] <= 4
    assert all(row["tokens_per_second"] > 0 for row in rows)


def test_cycle_that_ends_an_answer_is_counted(tiny_model):
    (tiny_model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(0, 66, 4))}))
    rows = measure(tiny_model, tiny_model)["rows"]
    assert all(1 < row["tokens_per_cycle"] <= 4 for row in rows if row["draft_tokens"] == 3)


def test_answer_that_drafts_change_is_a_failure(saved_tiny_model, monkeypatch):
    def answer(*given, honest=drafts.answer):
        run = honest(*given)
        run.answers[1][-1] += run.accepted > 0
        return run

    monkeypatch.setattr(drafts, "answer", answer)
    with pytest.raises(SystemExit, match=r"draft_tokens=3, the answer to .*job interview.* is another"):
        measure(saved_tiny_model, saved_tiny_model)


def test_model_without_a_drafter_is_refused(saved_tiny_model):
    with pytest.raises(SystemExit, match="--draft"):
        measure(saved_tiny_model, None)
