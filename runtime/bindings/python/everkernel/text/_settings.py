"""How to generate: a request's options, over the checkpoint's settings, over plain defaults."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from everkernel import _native
from everkernel._errors import InvalidArgument
from everkernel._files import read_json, read_model_config, stated_context, without_nulls
from everkernel._request import RequestOptions
from everkernel.text._errors import InvalidRequest
from everkernel.text._options import whole_number

_MOST_STOPS, _LONGEST_STOP = 64, 1024

_FILTERS = ("top_k", "top_p", "min_p")
_SAMPLING = ("temperature", *_FILTERS)
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# These go to the Decoder as they are.
_PASSED_ON = (
    *(*_SAMPLING, *_PENALTIES, "seed", "logit_bias", "ignore_eos", "speculate"),
    *("log_probability", "top_count", "score_prompt", "priority", "scope"),
)

# What else makes transformers choose other tokens, with the value that turns each off.
_NOT_IMPLEMENTED: dict[str, object] = {
    **dict.fromkeys(["num_beams", "num_return_sequences", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"], 0),
    **{name: [] for name in ["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"]},
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "max_time"]),
    **dict.fromkeys(["dola_layers", "constraints", "force_words_ids", "watermarking_config"]),
    "token_healing": False,
}
_NOT_IMPLEMENTED_IF_SAMPLING: dict[str, object] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_NOT_IMPLEMENTED_IF_GREEDY: dict[str, object] = {"penalty_alpha": 0}


@dataclass(frozen=True)
class Settings:
    options: RequestOptions
    stops: list[str]
    max_tokens: int | None


def _is_at_least(value: object, least: object) -> bool:
    return isinstance(value, int | float) and isinstance(least, int | float) and value >= least


class GenerationConfig:
    """In `given`, an option that is None counts as not given."""

    def __init__(self, folder: Path) -> None:
        self._context = stated_context(folder)
        # As in transformers, the settings in config.json count only if there is no file for them.
        if (file := folder / "generation_config.json").exists():
            self.file, self.values = file, without_nulls(read_json(file))
        else:
            self.file, self.values = folder / "config.json", read_model_config(folder)

    def choose(self, given: Mapping[str, Any]) -> Settings:
        given = without_nulls(given)
        options = self.sampling(given) | {name: given[name] for name in _PASSED_ON if name in given}
        for name, value in options.items():
            try:
                _native.validate_request_options({name: value})
            except InvalidArgument as error:
                raise InvalidRequest(str(error), name) if name in given else self._bad(name, name) from error
        return Settings(cast(RequestOptions, options), self._stops(given), self._max_tokens(given))

    def sampling(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The temperature, and those of the checkpoint's settings that are in effect at it."""
        config, given = self.values, without_nulls(given)
        values = {name: config[name] for name in _PENALTIES if name in config}
        # Asking for any kind of sampling turns it on, since an option must never be ignored.
        if given.keys() & _SAMPLING:
            values["temperature"] = given.get("temperature", config.get("temperature") or 1.0)
        else:
            values["temperature"] = config.get("temperature", 1.0) if config.get("do_sample") else 0.0
        if values["temperature"] != 0:
            values |= {name: config[name] for name in _FILTERS if name in config}
            if _is_at_least(values.get("top_p"), 1):
                del values["top_p"]
        return values

    def notes(self, given: Mapping[str, Any]) -> list[str]:
        """Names the settings that would make transformers choose other tokens."""
        config, samples = self.values, self.sampling(given)["temperature"] != 0
        neutral = _NOT_IMPLEMENTED | (_NOT_IMPLEMENTED_IF_SAMPLING if samples else _NOT_IMPLEMENTED_IF_GREEDY)
        names = [name for name, value in neutral.items() if config.get(name, value) != value]
        # It counts the prompt too, and is mostly a leftover that would end a chat in its first turn.
        is_overridden = "max_new_tokens" in config or given.get("max_tokens") is not None
        if "max_length" in config and not is_overridden and not _is_at_least(config["max_length"], self._context):
            names.append("max_length")
        if config.get("cache_implementation") == "quantized":
            names.append("cache_implementation")
        return [f"{self.file} sets {', '.join(names)}, which everkernel does not apply."] if names else []

    def _max_tokens(self, given: dict[str, Any]) -> int | None:
        if "max_tokens" in given:
            return whole_number("max_tokens", given["max_tokens"], 0)
        limit = self.values.get("max_new_tokens")
        if limit is not None and not (type(limit) is int and limit >= 1):
            raise self._bad("max_new_tokens", "max_tokens")
        return limit

    def _stops(self, given: dict[str, Any]) -> list[str]:
        stops = given.get("stop", self.values.get("stop_strings", []))
        stops = list(stops) if isinstance(stops, list | tuple) else [stops]
        if len(stops) <= _MOST_STOPS and all(
            isinstance(stop, str) and 0 < len(stop) <= _LONGEST_STOP for stop in stops
        ):
            return stops
        if "stop" not in given:
            raise self._bad("stop_strings", "stop")
        raise InvalidRequest(
            f"A stop string needs at least one character, and there may be {_MOST_STOPS} of up to {_LONGEST_STOP} "
            f"characters. These are {reprlib.repr(stops)}.",
            "stop",
        )

    def _bad(self, key: str, option: str) -> InvalidRequest:
        flag = option.replace("_", "-")
        return InvalidRequest(f"{self.file} gives {self.values[key]!r} for {key}. Pass {option} or --{flag}.", option)
