"""Times what the users of one Decoder cost each other, from Python and with the Decoder's own thread."""

import argparse
import contextlib
import itertools
import json
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import everkernel as ek

TURN = 20


class Bench:
    """Each measurement is in seconds. No two prompts are alike, so that the cache helps none."""

    def __init__(self, decoder: ek.Decoder, arguments: argparse.Namespace) -> None:
        self.decoder, self.arguments = decoder, arguments
        self.random = random.Random(0)

    def ids(self, count: int) -> list[int]:
        return self.random.choices(range(self.decoder.model.info.vocabulary), k=count)

    def answer(self, prompt_tokens: int, new_tokens: int = 1) -> float:
        prompt, start = self.ids(prompt_tokens), time.perf_counter()
        tokens = list(self.decoder.generate(prompt, max_tokens=new_tokens, ignore_eos=True))
        seconds = time.perf_counter() - start
        if len(tokens) != new_tokens:
            raise SystemExit(f"An answer has {len(tokens)} tokens, and not {new_tokens}.")
        return seconds

    def scores(self) -> float:
        prompt, start = self.ids(self.arguments.scored), time.perf_counter()
        request = self.decoder.generate(prompt, max_tokens=0, score_prompt=True)
        request.wait()
        scores = request.prompt_scores()
        seconds = time.perf_counter() - start
        if [score.id for score in scores if -math.inf < score.log_probability <= 0] != prompt[1:]:
            raise SystemExit("The scores are not those of the prompt's tokens.")
        return seconds

    def turn(self, behind_prompt: float | None = None) -> float:
        """The first token of a conversation's next turn, so many seconds after a long prompt has begun."""
        chat, more = self.decoder.generate(self.ids(5 * TURN), max_tokens=1), self.ids(TURN)
        chat.wait()
        other = None
        if behind_prompt is not None:
            other = self.decoder.generate(self.ids(self.arguments.long), max_tokens=1)
            while other.statistics().queue_seconds is None and not other.finish():
                time.sleep(0)
            time.sleep(behind_prompt)
        start = time.perf_counter()
        chat.extend(more, max_tokens=1)
        chat.next()
        seconds = time.perf_counter() - start
        if other is not None:
            other.wait()
        return seconds

    def beside_talker(self, measure: Callable[[], float]) -> tuple[float, float]:
        """What `measure` gives, and the longest gap between the talker's tokens meanwhile."""
        talker = self.decoder.generate(self.ids(TURN), ignore_eos=True)
        talker.next()
        with ThreadPoolExecutor(1) as pool:
            times = pool.submit(lambda: [time.perf_counter() for _ in talker])
            try:
                start, seconds = time.perf_counter(), measure()
                end = time.perf_counter()
                if talker.finish():
                    raise SystemExit("The talker has ended too soon. The model needs a longer context.")
            finally:
                talker.cancel()
        marks = [start, *(each for each in times.result() if start < each < end), end]
        return seconds, max(later - earlier for earlier, later in itertools.pairwise(marks))


@contextlib.contextmanager
def busy_python_thread() -> Iterator[None]:
    done = Event()

    def spin() -> None:
        while not done.is_set():
            sum(range(200))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(spin)
        try:
            yield
        finally:
            done.set()


def measure(bench: Bench) -> dict[str, list[float]]:
    sizes = bench.arguments
    trials = range(sizes.trials)
    bench.answer(sizes.long)
    rows = {"a long prompt": [bench.answer(sizes.long) for _ in trials]}
    prompts, gaps = zip(*(bench.beside_talker(lambda: bench.answer(sizes.long)) for _ in trials), strict=True)
    rows["a long prompt, beside a talker"] = list(prompts)
    rows["that talker's longest gap"] = list(gaps)

    def turn_beside_talker(share: float) -> float:
        return bench.beside_talker(lambda: bench.turn(share * statistics.median(prompts)))[0]

    rows["a short turn"] = [bench.turn() for _ in trials]
    rows["a short turn, just behind a long prompt and beside a talker"] = [turn_beside_talker(0) for _ in trials]
    rows["a short turn, anywhere in that prompt"] = [turn_beside_talker(n / sizes.trials) for n in trials]
    rows["a short turn, just behind a long prompt that runs alone"] = [bench.turn(0) for _ in trials]

    rows["an answer"] = [bench.answer(TURN, sizes.new_tokens) for _ in trials]
    with busy_python_thread():
        rows["an answer, beside a busy Python thread"] = [bench.answer(TURN, sizes.new_tokens) for _ in trials]
    rows["a prompt"] = [bench.answer(sizes.scored) for _ in trials]
    rows["a prompt, scored"] = [bench.scores() for _ in trials]
    return rows


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="smollm2-135m", help="a Hugging Face folder, or a preset")
    parser.add_argument("--long", type=positive, default=6000, help="the tokens of the long prompt")
    parser.add_argument("--new-tokens", type=positive, default=256, help="those of an answer")
    parser.add_argument("--scored", type=positive, default=512, help="those of the prompt that is scored")
    parser.add_argument("--trials", type=positive, default=9, help="of each row")
    parser.add_argument("--token-gap", type=float, help="the Decoder's option, in seconds")
    parser.add_argument("--json", action="store_true", help="print the seconds of every trial")
    arguments = parser.parse_args()
    try:
        runtime = ek.Runtime()
        decoder = ek.Decoder(ek.Model.load(runtime, arguments.model), token_gap=arguments.token_gap)
        decoder.start_thread()
        rows = measure(Bench(decoder, arguments))
    except ek.Error as error:
        raise SystemExit(f"users: {error}") from error
    if arguments.json:
        print(json.dumps({"device": runtime.device.name, "seconds": rows}))
        return

    print(f"{runtime.device.name + ', ' + decoder.model.info.name + ', ms':<62}{'median':>9}{'most':>9}{'times':>7}")
    for name, seconds in rows.items():
        median, undisturbed = statistics.median(seconds), name.split(",")[0]
        ratio = f"{median / statistics.median(rows[undisturbed]):7.2f}" if undisturbed != name else ""
        print(f"{name:<62}{1e3 * median:9.2f}{1e3 * max(seconds):9.2f}{ratio}")


if __name__ == "__main__":
    main()
