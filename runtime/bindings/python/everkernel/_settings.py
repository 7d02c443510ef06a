"""How to generate: the command's options, over the checkpoint's generation_config.json, over plain defaults."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from everkernel import _native
from everkernel._checkpoint import read_json
from everkernel._errors import InvalidArgument, UserError
from everkernel._request import RequestOptions

DEFAULT_MAX_TOKENS = 1024

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# What else makes transformers choose other tokens, with the value that turns each off.
_NOT_IMPLEMENTED: dict[str, object] = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"], 0),
    **{name: [] for name in ["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"]},
    **dict.fromkeys(["top_h", "forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
}


@dataclass
class Settings:
    options: RequestOptions
    stops: list[str]
    # As asked for. `options` has what the latest prompt left room for.
    max_tokens: int
    notes: list[str] = field(default_factory=list)


def _bad_value(file: Path, name: str, value: object) -> UserError:
    key = "max_new_tokens" if name == "max_tokens" else name
    return UserError(f"{file} gives {value!r} for {key}. Pass --{name.replace('_', '-')}.")


def choose_settings(folder: Path, arguments: Mapping[str, Any]) -> Settings:
    """`arguments` are the command's, where None stands for one that was not given."""
    file = folder / "generation_config.json"
    given = {name: value for name, value in arguments.items() if value is not None}
    config = {name: value for name, value in read_json(file).items() if value is not None}

    values = {"temperature": 1.0, "max_tokens": config.get("max_new_tokens", DEFAULT_MAX_TOKENS)}
    values |= {name: config[name] for name in _SAMPLING + _PENALTIES if name in config}
    # Asking for any kind of sampling turns it on, since an option must never be ignored.
    if not config.get("do_sample") and not given.keys() & _SAMPLING:
        values["temperature"] = 0.0
    values["seed"] = secrets.randbits(32)
    values |= {
        name: given[name] for name in (*_SAMPLING, *_PENALTIES, "max_tokens", "seed", "speculate") if name in given
    }

    for name, value in values.items():
        try:
            _native.validate_request_options({name: value})
        except InvalidArgument as error:
            if name in given:
                raise
            raise _bad_value(file, name, value) from error
    if values["max_tokens"] < 1:
        raise _bad_value(file, "max_tokens", values["max_tokens"])

    stops = given.get("stop", config.get("stop_strings", []))
    stops = stops if isinstance(stops, list) else [stops]
    if not all(isinstance(stop, str) and stop for stop in stops):
        source = "these are" if "stop" in given else f"{file} gives"
        raise UserError(f"A stop string needs at least one character, but {source} {stops!r}. Pass another --stop.")
    unused = [name for name, neutral in _NOT_IMPLEMENTED.items() if config.get(name, neutral) != neutral]
    notes = [f"{file} sets {', '.join(unused)}, which everkernel does not apply."] if unused else []
    return Settings(cast(RequestOptions, values), stops, int(values["max_tokens"]), notes)
