"""An Engine's streams: blocking and with asyncio, among threads, cancels and Ctrl-C."""

import asyncio
import math
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import everkernel as ek
import pytest
from chat_models import TOOLS, VOCABULARY
from everkernel._sandbox import pool
from everkernel.text import Engine, InvalidRequest, PromptTooLong, Raw, Tokenizer

# A random model's whole answer of bytes, without an end.
ENDLESS = {"ignore_eos": True, "logit_bias": dict.fromkeys(range(256, VOCABULARY), -math.inf), "temperature": 1.0}


def bare_ids(engine, prompt, **options):
    return tuple(token.id for token in engine.decoder.generate(prompt, **options))


def assert_all_pages_are_free(engine):
    while engine.decoder.step():
        pass
    statistics = engine.decoder.statistics()
    assert (statistics.running, statistics.waiting, statistics.free_pages) == (0, 0, statistics.pages)


def test_each_kind_of_prompt_gives_the_decoders_tokens_and_their_text(tiny_model, runtime):
    with Engine.load(tiny_model, runtime=runtime) as engine:
        raw = "[user]Hello[assistant]"
        ids = engine.tokenizer.encode_raw(raw)
        expected = bare_ids(engine, ids, max_tokens=12)
        for prompt in "Hello", [{"role": "user", "content": "Hello"}], Raw(raw), ids:
            stream = engine.generate(prompt, max_tokens=12)
            deltas = list(stream)
            assert [delta.finish for delta in deltas] == [*[None] * (len(deltas) - 1), "length"]
            assert "".join(delta.text for delta in deltas) == engine.tokenizer.decode(expected)
            assert (stream.prompt_ids, stream.result().ids, list(stream)) == (ids, expected, [])
        assert engine.decoder.has_thread()
    assert not engine.decoder.has_thread()


def test_readers_step_a_decoder_that_has_no_thread(engines):
    engine = Engine(ek.Decoder(engines["plain"].decoder.model), engines["plain"].tokenizer, thread=False)
    assert len(engine.generate("Hi", max_tokens=5, **ENDLESS).result().ids) == 5
    assert engine.generate("Hi", regex="abc").result().text == "abc"
    assert not engine.decoder.has_thread()


def test_several_answers_have_their_own_seeds_and_share_the_prompt(engines):
    engine, prompt = engines.new(max_running=2), list(range(200))
    stream = engine.generate(prompt, n=5, seed=2**64 - 2, max_tokens=6, **ENDLESS)
    assert sorted(delta.index for delta in stream if delta.finish) == list(range(5))
    assert engine.decoder.statistics().rows < 2 * len(prompt)
    assert [answer.seed for answer in stream.answers] == [2**64 - 2, 2**64 - 1, 0, 1, 2]
    assert [answer.usage.cached_tokens for answer in stream.answers] == [0, 192, 192, 192, 192]
    for answer in stream.answers:
        assert answer.ids == bare_ids(engine, prompt, seed=answer.seed, max_tokens=6, **ENDLESS)


def test_answer_that_waits_for_a_slot_holds_back_no_other(engines):
    decoder = ek.Decoder(engines["plain"].decoder.model, max_running=1)
    stream = Engine(decoder, engines["plain"].tokenizer, thread=False).generate("Hi", n=2, max_tokens=40, **ENDLESS)
    assert max(len(delta.ids) for delta in stream) < 10
    assert [len(answer.ids) for answer in stream.answers] == [40, 40]


def test_prefixes_are_found_only_within_a_scope(engines):
    engine = engines.new()
    usages = [engine.generate(list(range(40)), max_tokens=1, scope=scope).result().usage for scope in "aba"]
    assert [usage.cached_tokens for usage in usages] == [0, 0, 32]
    assert all(0 <= usage.queue_seconds <= usage.first_token_seconds for usage in usages)


def test_scores_are_the_decoders_with_each_tokens_bytes(engines):
    engine, options = engines["plain"], {"max_tokens": 40, "seed": 3, "top_count": 2, **ENDLESS}
    stream = engine.generate("Hi", **options)
    answer, tokens = stream.result(), list(engine.decoder.generate(stream.prompt_ids, log_probability=True, **options))
    ours = [
        (score.id, score.log_probability, [(top.id, top.log_probability) for top in score.top])
        for score in answer.scores
    ]
    assert ours == [(token.id, token.log_probability, token.top) for token in tokens]
    assert sorted(map(engine.tokenizer.token_bytes, range(256))) == [bytes([byte]) for byte in range(256)]
    assert max(score.bytes for score in answer.scores) > b"\x7f"
    assert b"".join(score.bytes for score in answer.scores).decode(errors="replace").rstrip("\ufffd") == answer.text


def test_stop_string_ends_the_answer_and_its_request(engines):
    engine, options = engines.new(), {"seed": 1, **ENDLESS}
    whole = engine.generate("Hi", max_tokens=60, **options).result().text
    stop = re.findall("[ -~]", whole)[10]
    answer = engine.generate("Hi", stop=stop, **options).result()
    assert (answer.text, answer.finish, answer.cut_by) == (whole[: whole.index(stop)], "stop", None)
    assert engine.tokenizer.decode(answer.ids).endswith(stop)
    assert engine.decoder.statistics().running == 0


def test_cut_answer_names_its_limit(engines):
    engine = engines.new(cache_tokens=32)
    results = [engine.generate([1] * 20, max_tokens=limit, **ENDLESS).result() for limit in (0, 12, 2**70, None)]
    assert [(each.usage.tokens, each.cut_by) for each in results] == [
        (0, "max_tokens"),
        (12, "max_tokens"),
        (12, "cache"),
        (12, "cache"),
    ]
    with pytest.raises(PromptTooLong, match="32 tokens, which leaves no room in the cache of 32"):
        engine.generate([1] * 32)


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("prompt", "options", "field", "cause"),
    [
        ([], {}, "prompt", "empty"),
        (b"Hi", {}, "prompt", "not bytes"),
        ([1, VOCABULARY], {}, "prompt", "ids are from 0 to 299"),
        (Raw("a" * (3 << 20)), {}, "prompt", "limit of 2 MiB"),
        (user("a" * (1 << 20)) * 5, {}, "messages", "limit of 4 MiB"),
        ("a" * (1 << 20), {}, "messages", "twice as long"),
        ("\ud800", {}, "messages", "surrogate"),
        ([{"role": "im_end", "content": ""}], {}, "messages", "role is one of"),
        (user([{"type": "image_url"}]), {}, "messages", "image_url"),
        (user({1}), {}, "messages", "holds a set"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}], {}, "messages", "not JSON"),
        (Raw("Hi"), {"tools": TOOLS}, "tools", "needs messages"),
        ("Hi", {"tools": TOOLS * 2}, "tools", "Two tools"),
        ("Hi", {"tools": [{"name": 'a"b'}]}, "tools", "name has"),
        ("Hi", {"tools": TOOLS, "tool_choice": {"name": "other"}}, "tool_choice", "other"),
        ("Hi", {"tool_choice": "required"}, "tool_choice", "no tools"),
        ("Hi", {"top_p": 2}, "top_p", "top_p"),
        ("Hi", {"seed": -1}, "seed", "seed"),
        ("Hi", {"top_count": 21}, "top_count", "top_count"),
        ("Hi", {"logit_bias": {VOCABULARY: 1.0}}, "logit_bias", "logit_bias"),
        ("Hi", {"max_tokens": 1.5}, "max_tokens", "whole number"),
        ("Hi", {"n": 129}, "n", "from 1 to 128"),
        ("Hi", {"stop": ["a"] * 65}, "stop", "may be 64"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) and value.isascii() else "",
)
def test_bad_input_is_refused_with_its_field(engines, prompt, options, field, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        engines["qwen"].generate(prompt, **options)
    assert refusal.value.field == field


def test_unknown_option_is_named(engines):
    with pytest.raises(TypeError, match="max_token`"):
        engines["qwen"].generate("Hi", max_token=1)


@pytest.mark.parametrize("options", [{}, {"regex": "a+"}])
def test_failed_request_raises_for_its_reader_alone(engines, options):
    engine = engines["plain"]
    other = engine.generate("Hi", max_tokens=30, **ENDLESS)
    stream = engine.generate("Hi", logit_bias=dict.fromkeys(range(VOCABULARY), -math.inf), **options)
    for _ in range(2):
        with pytest.raises(ek.Error, match=r"allow"):
            stream.result()
    assert len(other.result().ids) == 30


def test_every_token_comes_once_and_every_answer_ends_once_among_threads_loops_and_cancels(engines):
    engine = engines.new("plain", max_running=4)

    def request(number):
        chance = random.Random(number)
        options = {"regex": "[a-z]{30}", "temperature": 1.0} if chance.random() < 0.3 else ENDLESS
        return options | {"seed": number, "n": chance.choice([1, 3]), "max_tokens": 24}, chance.choice([0, 0.003, 9, 9])

    def check(stream, deltas, options):
        for index, answer in enumerate(stream.answers):
            own = [delta for delta in deltas if delta.index == index]
            assert [delta.finish for delta in own if delta.finish] == [own[-1].finish] == [answer.finish]
            whole = engine.generate("Hi", **options | {"n": 1, "seed": answer.seed}).result()
            assert answer.ids == sum((delta.ids for delta in own), ()) == whole.ids[: len(answer.ids)]
            assert whole.text.startswith(answer.text)
            assert answer.finish == "cancelled" or (answer.text, answer.ids) == (whole.text, whole.ids)
        return stream.answers[0].finish

    async def read_async(stream):
        deltas = []
        while True:
            try:
                deltas.append(await asyncio.wait_for(anext(stream), 0.002))
            except asyncio.TimeoutError:
                continue
            except StopAsyncIteration:
                return deltas

    def client(number):
        options, patience = request(number)
        stream = asyncio.run(engine.generate_async("Hi", **options)) if number % 3 else engine.generate("Hi", **options)
        timer = threading.Timer(patience, stream.cancel)
        timer.start()
        deltas = asyncio.run(read_async(stream)) if number % 2 else list(stream)
        timer.cancel()
        return check(stream, deltas, options)

    with ThreadPoolExecutor(6) as clients:
        assert set(clients.map(client, range(36))) == {"length", "cancelled"}
    assert_all_pages_are_free(engine)


def test_ctrl_c_at_any_line_loses_and_repeats_nothing(engines):
    engine, chance, interrupts = engines["qwen"], random.Random(5), 0
    options = {"seed": 4, "n": 2, "max_tokens": 30, "stop": "never", **ENDLESS}

    def trace(frame, event, argument):
        if "everkernel" not in frame.f_code.co_filename or frame.f_code.co_name in ("<genexpr>", "cancel", "_advance"):
            return None  # Closing a generator swallows exceptions, and a real signal cannot skip a lock's release.
        if event == "line" and chance.random() < 0.004:
            raise KeyboardInterrupt
        return trace

    (whole := engine.generate("Hi", **options)).result()
    for _ in range(15):
        stream, deltas = engine.generate("Hi", **options), []
        while sum(delta.finish is not None for delta in deltas) < 2:
            sys.settrace(trace)
            try:
                deltas.extend(stream)
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.settrace(None)
        assert list(stream) == []
        for index, answer in enumerate(whole.answers):
            assert "".join(delta.text for delta in deltas if delta.index == index) == answer.text
            assert stream.answers[index].ids == answer.ids
    assert interrupts > 15


@pytest.mark.parametrize("options", [ENDLESS, {"regex": "a{4000}"}])
def test_stream_that_goes_or_whose_engine_closes_is_cancelled(engines, options):
    engine = engines.new("plain")
    next(iter(engine.generate("Hi", **options)))
    stream = engine.generate("Hi", **options)
    engine.close()
    assert stream.result().finish == "cancelled"
    del stream
    assert engine.decoder.statistics().running == 0
    assert engine.decoder.statistics().tokens < 4000
    with pytest.raises(ek.Error, match="closed"):
        engine.generate("Hi")


def test_program_may_end_while_answers_run(engines):
    program = f"""
from everkernel.text import Engine
engine = Engine.load({str(engines.folder("plain"))!r})
streams = [engine.generate("Hi", regex="[ab]{{4000}}"), engine.generate("Hi", ignore_eos=True)]
print(len([next(iter(stream)) for stream in streams]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "2\n", "")


@pytest.mark.parametrize("slow", [{"variables": {"topic": "slow"}}, {"regex": "slow"}])
def test_slow_template_or_grammar_stalls_no_other_request_of_the_loop(engines, monkeypatch, slow):
    engine, begun, go_on, ask = engines["plain"], threading.Event(), threading.Event(), pool._Worker.ask

    def ask_slowly(worker, question):
        if b"slow" in question:
            begun.set()
            assert go_on.wait(60)
        return ask(worker, question)

    async def main():
        waiting = asyncio.create_task(engine.generate_async("Hi", max_tokens=1, **slow))
        await asyncio.to_thread(begun.wait)
        other = await (await engine.generate_async("Hi", regex="quick")).result_async()
        assert (other.text, waiting.done()) == ("quick", False)
        go_on.set()
        await (await waiting).result_async()

    monkeypatch.setattr(pool._Worker, "ask", ask_slowly)
    asyncio.run(main())


def test_other_threads_run_while_a_text_is_tokenised(engines):
    """With so long an interval, a thread gets the GIL only if the other lets go of it."""
    tokenizer, text, may_run, order = Tokenizer(engines.folder("plain")), "word " * 100_000, threading.Event(), []
    tokenizer._encoder._context = None
    other, interval = threading.Thread(target=lambda: may_run.wait() and order.append("other")), sys.getswitchinterval()
    other.start()
    sys.setswitchinterval(100)
    try:
        may_run.set()
        tokenizer.encode_raw(text)
        order.append("tokenised")
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert order == ["other", "tokenised"]


def test_scores_of_a_prompt_are_those_that_its_tokens_had_as_an_answer(engines):
    engine = engines["plain"]
    answer = engine.generate(
        [1], max_tokens=20, log_probability=True, seed=1, ignore_eos=True, temperature=1.0
    ).result()
    stream = engine.generate([1, *answer.ids], max_tokens=0, score_prompt=True, n=2)
    assert stream.result().ids == ()
    assert stream.prompt_scores() == list(answer.scores)
