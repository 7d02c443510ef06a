"""What the Python layer makes of a checkpoint's folder and its generation_config.json."""

import json
import shutil
from types import SimpleNamespace

import pytest
from everkernel._checkpoint import Checkpoint
from everkernel._errors import CheckpointError
from everkernel.text import InvalidRequest
from everkernel.text._settings import GenerationConfig


def settings_from(folder, config, **arguments):
    (folder / "generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    config = GenerationConfig(folder)
    return SimpleNamespace(options=config.choose(arguments).options, notes=config.notes(arguments))


@pytest.mark.parametrize(
    ("key", "value", "option", "cure"),
    [
        ("top_p", -0.5, "top_p", 0.5),
        ("temperature", -1, "temperature", 1.0),
        ("top_k", "fifty", "top_k", 50),
        ("repetition_penalty", 0, "repetition_penalty", 1.0),
        ("max_new_tokens", 0, "max_tokens", 5),
        ("stop_strings", [""], "stop", ["x"]),
    ],
)
def test_bad_generation_value_names_its_file_and_an_option_replaces_it(key, value, option, cure, tmp_path):
    config = {"do_sample": True, key: value}
    with pytest.raises(InvalidRequest, match=rf"generation_config\.json gives .*--{option.replace('_', '-')}\."):
        settings_from(tmp_path, config)
    settings_from(tmp_path, config, **{option: cure})


def test_generation_settings_that_are_not_applied_are_named(tmp_path):
    neutral = {"num_beams": 1, "typical_p": 1.0, "suppress_tokens": [], "top_h": None}
    assert settings_from(tmp_path, neutral).notes == []
    [note] = settings_from(tmp_path, neutral | {"num_beams": 4, "bad_words_ids": [[1]]}).notes
    assert "generation_config.json sets num_beams, bad_words_ids," in note


def test_settings_that_would_have_no_effect_are_neither_refused_nor_named(tmp_path):
    settings = settings_from(tmp_path, {"temperature": -1, "top_k": -1, "top_p": 7, "typical_p": 0.5})
    assert (settings.options["temperature"], settings.notes) == (0, [])
    assert "top_p" not in settings_from(tmp_path, {"do_sample": True, "top_p": 1.5}).options
    assert "typical_p" in settings_from(tmp_path, {"typical_p": 0.5}, top_k=5).notes[0]


def test_max_length_is_named_only_if_it_would_end_an_answer(tmp_path):
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 4096}')
    assert "max_length" in settings_from(tmp_path, {"max_length": 20}).notes[0]
    assert settings_from(tmp_path, {"max_length": 4096}).notes == []
    assert settings_from(tmp_path, {"max_length": 20}, max_tokens=5).notes == []


@pytest.mark.parametrize("has_own_file", [False, True])
def test_settings_in_config_json_count_when_they_do_in_transformers(tiny_model, has_own_file):
    from transformers import AutoModelForCausalLM

    file = tiny_model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_sample": True, "temperature": 0.5, "top_k": 7}))
    if not has_own_file:
        (tiny_model / "generation_config.json").unlink()
    theirs = AutoModelForCausalLM.from_pretrained(tiny_model).generation_config
    ours = GenerationConfig(tiny_model).choose({})
    assert bool(theirs.do_sample) != has_own_file
    assert (ours.options["temperature"], ours.options.get("top_k")) == (theirs.temperature or 0, theirs.top_k)


@pytest.mark.parametrize(("name", "advice"), [("model.gguf", "GGUF"), ("pytorch_model.bin", "pickle")])
def test_other_formats_are_explained_as_a_file_and_in_a_folder(name, advice, tmp_path):
    (tmp_path / name).touch()
    for path in tmp_path, tmp_path / name:
        with pytest.raises(CheckpointError, match=advice):
            Checkpoint(str(path))


def test_whole_entry_of_the_hub_cache_leads_to_its_main_snapshot(tmp_path, tiny_model):
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs/main").write_text("abc\n")
    shutil.copytree(tiny_model, tmp_path / "snapshots/abc")
    assert Checkpoint(str(tmp_path)).folder == tmp_path / "snapshots/abc"
