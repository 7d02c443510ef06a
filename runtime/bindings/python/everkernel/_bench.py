"""`everkernel bench`: the speed of a model on this machine, beside the speed of its memory."""

import json
import random
from argparse import Namespace
from typing import Any

from everkernel import _native
from everkernel._errors import UserError
from everkernel._model import Model
from everkernel._setup import Setup, is_preset
from everkernel._streams import tell

_WARM_UP_TOKENS = 4
# A long timing is its own average, and on a CPU three would take minutes.
_ROUNDS, _ENOUGH_US = 3, 2e6


def _measure(arguments: Namespace) -> dict[str, Any]:
    setup = Setup(arguments)
    source = arguments.model if is_preset(arguments.model) else setup.fetch()
    info = Model.inspect(source, draft="")
    length = arguments.prompt_length + arguments.new_tokens
    if length > info.context:
        raise UserError(
            f"{length} tokens are more than the context of {info.name}, {info.context}. "
            "Lower --prompt-length or --new-tokens."
        )
    tell("Measuring the speed of memory")
    bytes_per_second = setup.read_bandwidth()
    # With shared prefixes, a later round would find its prompt computed already.
    decoder = setup.load(source, cache_tokens=length, share_prefixes=False)
    prompt = random.Random(0).choices(range(info.vocabulary), k=arguments.prompt_length)

    def timed(tokens: int) -> dict[str, float]:
        return _native.time_decoding(
            decoder._handle, prompt, {"max_tokens": tokens, "ignore_eos": True}, setup.cache_format
        )

    timed(min(_WARM_UP_TOKENS, arguments.new_tokens))
    rounds = [timed(arguments.new_tokens)]
    while len(rounds) < _ROUNDS and rounds[0]["median_us"] * arguments.new_tokens < _ENOUGH_US:
        rounds.append(timed(arguments.new_tokens))
    times = {key: sorted(each[key] for each in rounds)[len(rounds) // 2] for key in rounds[0]}
    setup.write_trace(bytes_per_second)
    floor_us = 1e6 * times["step_bytes"] / bytes_per_second
    weight_bytes = decoder.model.info.weight_bytes
    return {
        "model": arguments.model,
        "random_weights": info.random_weights,
        "weight_bytes": weight_bytes,
        "bits_per_weight": 8 * weight_bytes / info.parameters,
        "load_seconds": setup.load_seconds,
        "device_name": setup.runtime.device.name,
        "prompt_length": arguments.prompt_length,
        "new_tokens": arguments.new_tokens,
        "tokens_per_second": 1e6 / times["median_us"],
        "first_token_us": times["first_token_us"],
        "median_us_per_token": times["median_us"],
        "p99_us_per_token": times["p99_us"],
        "cycle_us": times["cycle_us"],
        "tokens_per_cycle": times["tokens_per_cycle"],
        "drafter": decoder.model.info.drafter,
        "read_gb_per_second": bytes_per_second / 1e9,
        "floor_us": floor_us,
        "efficiency": floor_us / times["cycle_us"],
    }


_REPORT = """\
model        {model}{note}
weights      {gigabytes:.2f} GB, {bits_per_weight:.2f} bits each; loaded in {load_seconds:.2f} s
device       {device_name}
tokens       {prompt_length} in, {new_tokens} out
speed        {tokens_per_second:.1f} tokens/s: {median_us_per_token:.1f} us at the median, {p99_us_per_token:.1f} at p99
first token  {first_token_ms:.2f} ms
efficiency   {efficiency:.1%}: the floor is {floor_us:.1f} us, at {read_gb_per_second:.0f} GB/s"""


def bench(arguments: Namespace) -> int:
    report = _measure(arguments)
    if arguments.json:
        print(json.dumps(report))
    else:
        note = " (random weights)" if report["random_weights"] else ""
        scaled = {"gigabytes": report["weight_bytes"] / 1e9, "first_token_ms": report["first_token_us"] / 1000}
        print(_REPORT.format(**report, **scaled, note=note))
        if report["drafter"]:
            print("drafts       {tokens_per_cycle:.2f} tokens in a cycle of {cycle_us:.1f} us".format(**report))
    return 0
