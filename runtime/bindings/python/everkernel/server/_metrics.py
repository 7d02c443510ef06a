"""What GET /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from everkernel._decoder import Decoder
from everkernel.server._capacity import Capacity

_SECONDS = [round(step * 10.0**power, 6) for power in range(-4, 2) for step in (1, 2, 3, 5, 7)]

# By the metric's name: the field of the Decoder's statistics, and its meaning.
_GAUGES = {
    "running_answers": ("running", "Answers that hold a slot of the Decoder."),
    "waiting_answers": ("waiting", "Answers in line for a slot."),
    "cache_pages": ("pages", "Pages of the KV cache."),
    "free_cache_pages": ("free_pages", "Pages that no answer holds. They may still hold a prefix to share."),
}
_COUNTERS = {
    "steps": ("steps", "Forward passes."),
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts, once for each answer."),
    "cached_tokens": ("cached_tokens", "Those of them that were found in the cache."),
    "generated_tokens": ("tokens", "Tokens generated."),
    "evicted_pages": ("evicted_pages", "Pages whose prefix was overwritten for lack of room."),
    "preemptions": ("preemptions", "Times that an answer gave its slot to another."),
}


class _State(Collector):
    def __init__(self, decoder: Decoder, capacity: Capacity) -> None:
        self._decoder, self._capacity = decoder, capacity

    def collect(self) -> Iterator[Metric]:
        statistics = self._decoder.statistics()
        for family, table in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for name, (field, meaning) in table.items():
                yield family(f"everkernel_{name}", meaning, getattr(statistics, field))
        yield GaugeMetricFamily("everkernel_open_answers", "Answers taken on and not yet sent.", self._capacity.taken)
        yield GaugeMetricFamily("everkernel_max_open_answers", "Beyond so many comes a 429.", self._capacity.limit)


class Metrics:
    def __init__(self, decoder: Decoder, capacity: Capacity) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_State(decoder, capacity))
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "everkernel_requests",
            "Requests to generate, by how they ended.",
            ["route", "status"],
            registry=self.registry,
        )
        self.queue_seconds = self._histogram("queue", "An answer's time in line for a slot.")
        self.first_token_seconds = self._histogram(
            "first_token", "From a request's arrival to an answer's first token."
        )
        self.token_seconds = self._histogram("token", "The mean time between the tokens of an answer.")

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"everkernel_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)
