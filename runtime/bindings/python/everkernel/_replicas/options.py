"""From a completion request of Dynamo's to everkernel's options. A field that is not known here is refused."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from everkernel._errors import InvalidArgument
from everkernel._files import without_nulls
from everkernel.text import Options

_SAME_NAME = (
    *("max_tokens", "ignore_eos", "temperature", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# The frontend applies these to the tokens that it gets, and cancels the request when it stops.
_OF_THE_FRONTEND = {
    *("stop", "stop_token_ids", "stop_token_ids_hidden", "stop_token_ids_visible", "include_stop_str_in_output"),
    *("no_stop_trim", "skip_special_tokens", "return_tokens_as_token_ids", "formatted_prompt"),
}
CHANGES_NOTHING = {"n": 1, "best_of": 1, "min_tokens": 0, "use_beam_search": False, "length_penalty": 1}
_OTHER_INPUTS = ("prompt_embeds", "multi_modal_data", "encoder_result", "prefill_result")


def refuse(names: Sequence[str]) -> None:
    if names:
        raise InvalidArgument(f"A replica does not implement {', '.join(f'`{name}`' for name in sorted(names))}.")


def _fields(request: Mapping[str, Any]) -> dict[str, Any]:
    """All that a request asks for beside its token ids, from the groups in which Dynamo keeps it."""
    fields = {name: request[name] for name in _OTHER_INPUTS if request.get(name)}
    for group in "sampling_options", "stop_conditions", "output_options":
        fields |= without_nulls(request.get(group))
    fields |= without_nulls(without_nulls(request.get("extra_args")).get("sampling_options"))
    guided = without_nulls(fields.pop("guided_decoding", None))
    return fields | {f"guided_{name}": value for name, value in guided.items()}


def translate(request: Mapping[str, Any]) -> Options:
    fields = _fields(request)
    options = {name: fields.pop(name, None) for name in _SAME_NAME}
    options |= {"schema": fields.pop("guided_json", None), "regex": fields.pop("guided_regex", None)}
    if "top_k" in fields:
        options["top_k"] = max(fields.pop("top_k"), 0)  # Both -1 and 0 keep all tokens.
    if "seed" in fields:
        options["seed"] = fields.pop("seed") % 2**64
    if "logprobs" in fields:
        options |= {"log_probability": True, "top_count": fields.pop("logprobs")}
    routing = without_nulls(request.get("routing"))
    options |= {"scope": routing.get("cache_salt"), "priority": routing.get("priority")}

    refuse([name for name in fields.keys() - _OF_THE_FRONTEND if fields[name] != CHANGES_NOTHING.get(name)])
    return cast(Options, without_nulls(options))
