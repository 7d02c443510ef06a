"""Times a drafter on chat and code prompts, one request at a time, and fails if drafts change any answer."""

import argparse
import itertools
import json
import time
from dataclasses import dataclass, field

import everkernel as ek
from everkernel.text import Engine

TOPICS = (
    *("the colour of the sky", "a job interview", "baking bread", "the tides", "learning a language", "vaccines"),
    *("the Roman Empire", "inflation", "chess openings", "sleep", "volcanoes", "jazz", "bees", "renting a flat"),
    *("black holes", "running a marathon"),
)
QUESTIONS = (
    *("Explain {} in a few sentences.", "Give me three tips about {}.", "Write a short poem about {}."),
    *("What do people get wrong about {}?", "Tell a child about {}.", "Write a quiz about {}."),
    *("Tell a story that involves {}.", "Write a letter to a friend about {}."),
)
TASKS = (
    *("checks whether a number is prime", "reverses a string", "merges two sorted lists", "counts the words of a text"),
    *("does a binary search", "multiplies two matrices", "finds the greatest common divisor", "removes duplicates"),
    *("checks that brackets are balanced", "parses a line of CSV", "finds the median", "converts Roman numerals"),
    *("finds the shortest path in a graph", "computes an edit distance", "lists all permutations", "sorts by heap"),
)
LANGUAGES = ("Python", "C", "JavaScript", "Java", "Go", "Rust", "C++", "Ruby")
PROMPTS = {
    "chat": [question.format(topic) for question, topic in itertools.product(QUESTIONS, TOPICS)],
    "code": [f"Write a {language} function that {task}." for language, task in itertools.product(LANGUAGES, TASKS)],
}


@dataclass
class Run:
    """The first token of each answer comes from its prompt, and is left out of the counts and the time."""

    answers: list[list[int]] = field(default_factory=list)
    seconds: float = 0
    accepted: int = 0

    def rates(self) -> dict[str, float]:
        tokens = sum(len(answer) - 1 for answer in self.answers)
        return {"tokens_per_cycle": tokens / (tokens - self.accepted), "tokens_per_second": tokens / self.seconds}


def answer(decoder: ek.Decoder, prompts: list[list[int]], limits: list[int], temperature: float) -> Run:
    run, before = Run(), decoder.statistics().accepted
    for seed, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
        request = decoder.generate(prompt, max_tokens=limit, temperature=temperature, seed=seed)
        request.next()
        start = time.perf_counter()
        request.wait()
        run.seconds += time.perf_counter() - start
        run.answers.append(list(request.tokens())[len(prompt) :])
    run.accepted = decoder.statistics().accepted - before
    if all(len(each) == 1 for each in run.answers):
        raise SystemExit("drafts: no answer has a second token to time.")
    return run


def measure(arguments: argparse.Namespace) -> dict[str, object]:
    with Engine.load(arguments.model, draft=arguments.draft, cache_tokens=256) as engine:
        model, tokenizer = engine.decoder.model, engine.tokenizer
    if not model.info.drafter:
        raise SystemExit("drafts: the model has no drafter of its own. Give one with --draft.")
    prompts = {
        kind: [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in texts[: arguments.prompts]]
        for kind, texts in PROMPTS.items()
    }
    rows, plain = [], dict[str, Run]()
    for length in 0, *arguments.draft_tokens, None:
        decoder = ek.Decoder(model, share_prefixes=False, draft_tokens=length, cache_tokens=arguments.new_tokens + 1024)
        for kind, ids in prompts.items():
            # No draft reaches a limit. So each cycle, the last one too, has one token that is not a draft.
            limits = [*map(len, plain[kind].answers)] if kind in plain else [arguments.new_tokens] * len(ids)
            run = answer(decoder, ids, limits, arguments.temperature)
            for text, ours, expected in zip(
                PROMPTS[kind], run.answers, plain.setdefault(kind, run).answers, strict=False
            ):
                if ours != expected:
                    raise SystemExit(f"drafts: with draft_tokens={length}, the answer to '{text}' is another.")
            rows.append({"kind": kind, "prompts": len(ids), "draft_tokens": length} | run.rates())
    return {"device": model.runtime.device.name, "model": model.info.name, "drafter": model.info.drafter, "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", required=True, help="a Hugging Face folder or id")
    parser.add_argument("--draft", help="likewise; by default the checkpoint's own")
    parser.add_argument("--draft-tokens", type=int, nargs="*", default=[3], help="fixed lengths, beside the default")
    parser.add_argument("--prompts", type=int, choices=range(1, 129), metavar="1..128", default=128, help="of a kind")
    parser.add_argument("--new-tokens", type=int, default=128, help="the most of an answer")
    parser.add_argument("--temperature", type=float, default=0, help="each prompt has a seed of its own")
    try:
        print(json.dumps(measure(parser.parse_args()), indent=1))
    except ek.Error as error:
        raise SystemExit(f"drafts: {error}") from error


if __name__ == "__main__":
    main()
