"""What the Python layer makes of a checkpoint's folder and its generation_config.json."""

import json

import pytest
from everkernel._checkpoint import Checkpoint
from everkernel._errors import UserError
from everkernel._settings import choose_settings


def settings_from(folder, config, **arguments):
    (folder / "generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return choose_settings(folder, arguments)


@pytest.mark.parametrize(
    ("key", "value", "option", "cure"),
    [
        ("top_p", 1.5, "top_p", 0.5),
        ("temperature", -1, "temperature", 1.0),
        ("top_k", "fifty", "top_k", 50),
        ("repetition_penalty", 0, "repetition_penalty", 1.0),
        ("max_new_tokens", 0, "max_tokens", 5),
        ("stop_strings", [""], "stop", ["x"]),
    ],
)
def test_bad_generation_value_names_its_file_and_an_option_replaces_it(key, value, option, cure, tmp_path):
    config = {"do_sample": True, key: value}
    with pytest.raises(UserError, match=rf"generation_config\.json gives .*--{option.replace('_', '-')}\."):
        settings_from(tmp_path, config)
    settings_from(tmp_path, config, **{option: cure})


def test_generation_settings_that_are_not_applied_are_named(tmp_path):
    neutral = {"num_beams": 1, "typical_p": 1.0, "suppress_tokens": [], "top_h": None}
    assert settings_from(tmp_path, neutral).notes == []
    [note] = settings_from(tmp_path, neutral | {"num_beams": 4, "bad_words_ids": [[1]]}).notes
    assert "generation_config.json sets num_beams, bad_words_ids," in note


@pytest.mark.parametrize(("name", "advice"), [("model.gguf", "GGUF"), ("pytorch_model.bin", "pickle")])
def test_other_formats_are_explained_as_a_file_and_in_a_folder(name, advice, tmp_path):
    (tmp_path / name).touch()
    for path in tmp_path, tmp_path / name:
        with pytest.raises(UserError, match=advice):
            Checkpoint(str(path))


def test_whole_entry_of_the_hub_cache_leads_to_its_main_snapshot(tmp_path):
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs/main").write_text("abc\n")
    (tmp_path / "snapshots/abc").mkdir(parents=True)
    assert Checkpoint(str(tmp_path)).folder == tmp_path / "snapshots/abc"


def test_weights_that_the_config_names_are_the_ones_downloaded(tmp_path, monkeypatch):
    config = json.dumps({"transformers_weights": "tuned.safetensors"})
    hub = {"config.json": config, "tokenizer.json": "", "model.safetensors": "", "tuned.safetensors": ""}

    def download(name, files, revision=None):
        for file in hub.keys() & files:
            (tmp_path / file).write_text(hub[file])
        return tmp_path

    monkeypatch.setattr("everkernel._checkpoint._download", download)
    Checkpoint("owner/model").fetch_weights()
    assert [file.name for file in tmp_path.glob("*.safetensors")] == ["tuned.safetensors"]

    del hub["tuned.safetensors"]
    (tmp_path / "tuned.safetensors").unlink()
    with pytest.raises(UserError, match=r"lacks all or part of tuned\.safetensors"):
        Checkpoint("owner/model").fetch_weights()
