"""The choice of settings, and the loading of a model."""

import json

import everkernel as ek
import pytest
from everkernel._runtime import with_wheels
from everkernel.text import InvalidRequest
from everkernel.text._settings import GenerationConfig

SAMPLED = {"do_sample": True, "temperature": 0.5, "top_p": 0.75, "repetition_penalty": 1.25, "max_new_tokens": 7}


@pytest.mark.parametrize(
    ("config", "arguments", "expected"),
    [
        ({}, {"top_k": None}, {"temperature": 0, "top_k": None, "max_tokens": None}),
        (SAMPLED, {}, {"temperature": 0.5, "top_p": 0.75, "repetition_penalty": 1.25, "max_tokens": 7}),
        (SAMPLED, {"temperature": 0.0, "max_tokens": 3}, {"temperature": 0, "top_p": None, "max_tokens": 3}),
        (SAMPLED | {"do_sample": False}, {}, {"temperature": 0, "repetition_penalty": 1.25}),
        (SAMPLED | {"do_sample": False}, {"top_k": 5}, {"temperature": 0.5, "top_k": 5, "top_p": 0.75}),
        ({"do_sample": True, "top_k": None}, {"seed": 2**64 - 1}, {"temperature": 1, "top_k": None, "seed": 2**64 - 1}),
        ({"temperature": 0.0}, {"top_p": 0.5}, {"temperature": 1, "top_p": 0.5}),
        (SAMPLED, {"top_p": 0.5, "temperature": 0.0}, {"temperature": 0}),
        ({"top_k": "many"}, {"top_k": 3}, {"top_k": 3}),
    ],
)
def test_options_override_the_checkpoints_defaults(tmp_path, config, arguments, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    settings = GenerationConfig(tmp_path).choose(arguments)
    options = settings.options | {"max_tokens": settings.max_tokens}
    assert {name: options.get(name) for name in expected} == expected


def test_checkpoint_may_give_stop_strings(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"stop_strings": "END"}')
    assert GenerationConfig(tmp_path).choose({}).stops == ["END"]
    assert GenerationConfig(tmp_path).choose({"stop": ["a", "b"]}).stops == ["a", "b"]


def test_default_of_the_wrong_type_names_its_file(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": "many"}')
    with pytest.raises(InvalidRequest, match=r"generation_config.json gives 'many' for top_k. Pass top_k or --top-k"):
        GenerationConfig(tmp_path).choose({})


def test_progress_of_loading_rises_to_the_end(tiny_model, runtime):
    progress = []
    ek.Model.load(runtime, tiny_model, progress=lambda done, total: progress.append(done / total))
    assert progress == sorted(progress)
    assert progress[-1] == 1


def test_ctrl_c_while_loading_passes_through_the_library(tiny_model):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ek.Model.load(ek.Runtime(device="cpu"), tiny_model, progress=interrupt)


def test_every_nvidia_folder_on_the_path_is_offered(tmp_path, monkeypatch):
    for name in "first/nvidia", "second", "third/nvidia":
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.setattr("sys.path", [str(tmp_path / name) for name in ("first", "second", "third")])
    for options in {}, {"cuda_wheels": None}:
        assert with_wheels(options)["cuda_wheels"] == [tmp_path / "first/nvidia", tmp_path / "third/nvidia"]
