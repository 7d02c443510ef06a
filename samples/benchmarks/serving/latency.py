"""What the server adds, for one client: to each token, over the bare step, and to the first, over a call in process."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from everkernel.text import Engine

from .client import Client
from .host import serving

_WARM_UP_ROUNDS = 2


def _medians(answer: Callable[[str], tuple[float, list[float]]], way: str, arguments: Namespace) -> dict[str, float]:
    """`answer` gives the time of its request, and the times at which its tokens came, alone or several at once."""
    first, each = [], []
    for number in range(_WARM_UP_ROUNDS + arguments.rounds):
        # It differs within the first page, so that nothing is found in the cache.
        start, times = answer(f"{way[0]}{number:05} Say something.")
        first.append(times[0] - start)
        each.append((times[-1] - times[0]) / (arguments.new_tokens - 1))
    return {
        "first_token_us": 1e6 * statistics.median(first[_WARM_UP_ROUNDS:]),
        "us_per_token": 1e6 * statistics.median(each[_WARM_UP_ROUNDS:]),
    }


def _in_process(engine: Engine, arguments: Namespace) -> dict[str, dict[str, float]]:
    def from_decoder(text: str) -> tuple[float, list[float]]:
        ids = engine.tokenizer.encode_chat([{"role": "user", "content": text}])
        start = time.perf_counter()
        request = engine.decoder.generate(ids, max_tokens=arguments.new_tokens, ignore_eos=True)
        return start, [time.perf_counter() for _ in request]

    def from_engine(text: str) -> tuple[float, list[float]]:
        start = time.perf_counter()
        stream = engine.generate(text, max_tokens=arguments.new_tokens, ignore_eos=True)
        return start, [time.perf_counter() for _ in stream]

    engine.decoder.stop_thread()
    bare = _medians(from_decoder, "decoder", arguments)
    engine.decoder.start_thread()
    return {"decoder": bare, "engine": _medians(from_engine, "engine", arguments)}


def measure_latency(arguments: Namespace) -> dict[str, Any]:
    with serving(arguments, _in_process) as host:
        client = Client(host.port)

        def from_server(text: str) -> tuple[float, list[float]]:
            options = {"max_tokens": arguments.new_tokens, "ignore_eos": True}
            start = client.ask(text, stream=True, stream_options={"include_usage": True}, **options)
            # The first chunk has the role, and comes before any token.
            _, *chunks, (_, last) = client.chunks()
            if last["usage"]["completion_tokens"] != arguments.new_tokens:
                raise RuntimeError(f"The answer was cut short: {last}")
            return start, [when for when, _ in chunks]

        server = _medians(from_server, "server", arguments)
    decoder, engine = host.in_process["decoder"], host.in_process["engine"]
    return {
        "model": arguments.model,
        "device_name": host.device_name,
        "new_tokens": arguments.new_tokens,
        "decoder": decoder,
        "engine": engine,
        "server": server,
        "token_over_bare_step": server["us_per_token"] / decoder["us_per_token"],
        "first_token_ms_over_engine": (server["first_token_us"] - engine["first_token_us"]) / 1000,
        "first_token_ms_over_decoder": (server["first_token_us"] - decoder["first_token_us"]) / 1000,
    }
