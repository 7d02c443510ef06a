"""Clients that come, go and disconnect at random. No answer may be lost or mixed, and no page or memory may leak.

Each job may say only words of its own, so a token of another's shows on any device. On the CPU, where neighbours
change no bit, an answer must also be the one that the job got alone.
"""

import random
import string
import time
from argparse import Namespace
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .client import Client
from .host import FIRST_WORD, Host, serving, word

_WORDS_OF_A_JOB = 4
_MOST_GROWTH_MIB = 32
_SETTLING_SECONDS = 30


@dataclass
class _Job:
    prompt: str
    fields: dict[str, Any]
    words: set[str]
    length: int  # In words.
    alone: str = ""

    @property
    def is_guided(self) -> bool:
        return "regex" in self.fields

    def check(self, text: str, finish: str | None, usage: Any) -> None:
        words = text.split()
        if not set(words) <= self.words:
            raise RuntimeError(f"An answer has words of another: {sorted(set(words) - self.words)[:5]}")
        if len(words) != self.length or finish != ("stop" if self.is_guided else "length"):
            raise RuntimeError(f"An answer has {len(words)} of its {self.length} words, and ends with {finish}.")
        if not self.is_guided and usage["completion_tokens"] != self.length:
            raise RuntimeError(f"An answer of {self.length} tokens has the usage {usage}.")


def _make_jobs(arguments: Namespace, vocabulary: int) -> list[_Job]:
    chance, count = random.Random(0), 2 * arguments.clients
    if FIRST_WORD + count * _WORDS_OF_A_JOB > vocabulary:
        raise ValueError(f"A vocabulary of {vocabulary} is too small for {arguments.clients} clients.")

    def letters(most: int) -> str:
        return "".join(chance.choices(string.ascii_lowercase, k=chance.randint(1, most)))

    openings = [letters(arguments.prompt_length // 2) for _ in range(8)]
    jobs = []
    for number in range(count):
        ids = range(FIRST_WORD + number * _WORDS_OF_A_JOB, FIRST_WORD + (number + 1) * _WORDS_OF_A_JOB)
        length = chance.randint(1, arguments.new_tokens)
        fields: dict[str, Any] = {"logit_bias": dict.fromkeys(map(str, ids), 100), "temperature": 1, "seed": number}
        if number % 8 == 0:
            fields["regex"] = f"({'|'.join(map(word, ids))}){{{length}}}"
        else:
            fields |= {"max_tokens": length, "ignore_eos": True}
        prompt = chance.choice(openings) + letters(arguments.prompt_length // 2)
        jobs.append(_Job(prompt, fields, {word(token).strip() for token in ids}, length))
    return jobs


@dataclass
class _Record:
    """Of one client."""

    counts: Counter[str] = field(default_factory=Counter)
    first_token_ms: list[float] = field(default_factory=list)
    token_ms: list[float] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def _ask_whole(client: Client, job: _Job) -> str:
    client.ask(job.prompt, **job.fields)
    response = client.whole()
    text: str = response["choices"][0]["message"]["content"]
    job.check(text, response["choices"][0]["finish_reason"], response["usage"])
    return text


def _ask_streamed(client: Client, job: _Job, record: _Record, leave_after: int | None) -> str | None:
    before = client.ask(job.prompt, stream=True, stream_options={"include_usage": True}, **job.fields)
    text, finish, usage, ids, words = "", None, None, set(), 0
    for now, chunk in client.chunks():
        if "error" in chunk:
            raise RuntimeError(chunk["error"]["message"])
        ids.add(chunk["id"])
        usage = chunk["usage"]
        for choice in chunk["choices"]:
            finish, piece = choice["finish_reason"], choice["delta"].get("content", "")
            if piece:
                # Tokens that come together waited for the first of them. Under a regex, a word has several.
                (record.token_ms if text else record.first_token_ms).append(1000 * (now - before))
                before, words = now, words + piece.count(" ")
            text += piece
        if leave_after is not None and words >= leave_after:
            return None
    if len(ids) != 1:
        raise RuntimeError(f"One stream has the ids {ids}.")
    job.check(text, finish, usage)
    return text


def _visit(client: Client, job: _Job, chance: random.Random, record: _Record) -> str | None:
    """The answer, unless the client left before its end."""
    streams, leaves = chance.random() < 0.75, chance.random() < 0.25
    if streams:
        return _ask_streamed(client, job, record, chance.randrange(job.length) if leaves else None)
    if not leaves:
        return _ask_whole(client, job)
    client.ask(job.prompt, **job.fields)
    time.sleep(chance.uniform(0, 0.05))
    return None


def _act_as_client(host: Host, jobs: list[_Job], seed: int, until: float) -> _Record:
    chance, client, record = random.Random(seed), Client(host.port), _Record()
    while time.monotonic() < until:
        time.sleep(chance.expovariate(20))
        job, text = chance.choice(jobs), None
        try:
            text = _visit(client, job, chance, record)
        except (RuntimeError, OSError) as error:
            record.faults.append(str(error))
        record.counts["left" if text is None else "answered"] += 1
        if text not in (None, job.alone):
            record.counts["unlike_alone"] += 1
        if text is None or chance.random() < 0.25:
            client.disconnect()
    client.disconnect()
    return record


def _settled_metrics(port: int) -> tuple[dict[str, float], list[str]]:
    client, deadline = Client(port), time.monotonic() + _SETTLING_SECONDS
    while True:
        metrics = client.metrics()
        held = {name: metrics[f"everkernel_{name}_answers"] for name in ("open", "running", "waiting")}
        held["pages"] = metrics["everkernel_cache_pages"] - metrics["everkernel_free_cache_pages"]
        if not any(held.values()):
            return metrics, []
        if time.monotonic() > deadline:
            return metrics, [f"With all clients gone, the server still holds {held}."]
        time.sleep(0.1)


def _percentiles(values: list[float]) -> dict[str, float]:
    ranks = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {name: float(np.percentile(values, rank)) for name, rank in ranks.items()} if values else {}


def soak(arguments: Namespace) -> dict[str, Any]:
    with serving(arguments) as host, ThreadPoolExecutor(arguments.clients) as threads:
        jobs, client = _make_jobs(arguments, host.vocabulary), Client(host.port)
        for job in jobs:
            job.alone = _ask_whole(client, job)
        before, start = client.metrics(), time.monotonic()
        until = start + arguments.seconds
        clients = [threads.submit(_act_as_client, host, jobs, seed, until) for seed in range(arguments.clients)]
        resident_mib = []
        for _ in range(4):
            time.sleep(arguments.seconds / 4)
            resident_mib.append(Client(host.port).metrics()["process_resident_memory_bytes"] / 2**20)
        records = [each.result() for each in clients]
        seconds = time.monotonic() - start
        after, faults = _settled_metrics(host.port)

    counts: Counter[str] = sum((record.counts for record in records), Counter())
    faults += [fault for record in records for fault in record.faults]
    if counts["answered"] == 0:
        faults.append("No client got a whole answer.")
    if host.device == "cpu" and counts["unlike_alone"] > 0:
        faults.append(f"{counts['unlike_alone']} answers differ from those that their jobs got alone.")
    # The first quarter is for warming up.
    if resident_mib[-1] - resident_mib[0] > _MOST_GROWTH_MIB:
        faults.append(f"The server's memory grew by more than {_MOST_GROWTH_MIB} MiB.")
    grown = {name: after[name] - before[name] for name in before}
    return {
        "model": arguments.model,
        "device_name": host.device_name,
        "clients": arguments.clients,
        "seconds": seconds,
        **{name: counts[name] for name in ("answered", "left", "unlike_alone")},
        "tokens_per_second": grown["everkernel_generated_tokens_total"] / seconds,
        "first_token_ms": _percentiles([each for record in records for each in record.first_token_ms]),
        "between_tokens_ms": _percentiles([each for record in records for each in record.token_ms]),
        **{name: grown[f"everkernel_{name}_total"] for name in ("cached_tokens", "evicted_pages", "preemptions")},
        "pages": after["everkernel_cache_pages"],
        "free_pages": after["everkernel_free_cache_pages"],
        "resident_mib": resident_mib,
        "faults": faults[:20],
    }
