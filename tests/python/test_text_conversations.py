"""Conversations: what they remember, and what a turn costs."""

import asyncio
import json
import math
import sys

import pytest
from chat_models import TOOLS, VOCABULARY
from everkernel._sandbox import pool
from everkernel.text import Engine, InvalidRequest, PromptTooLong, Tokenizer, _encoder, _markers
from everkernel.text._prompt import ChatPrompt

LETTERS = {"logit_bias": dict.fromkeys(range(90, VOCABULARY), -math.inf), "temperature": 1.0, "seed": 1}


def said(chat):
    return [message["content"] for message in chat.messages]


def assert_answers_as_if_asked_anew(engine, chat, stream, **options):
    answer = stream.result()
    anew = engine.generate(chat.messages[:-1], scope="other", **options)
    assert (stream.prompt_ids, answer.ids) == (anew.prompt_ids, anew.result().ids)
    return answer


def test_later_turns_compute_only_their_new_tokens(tiny_model, runtime):
    with Engine.load(tiny_model, runtime=runtime) as engine:
        chat = engine.conversation("Be brief", max_tokens=10)
        first = chat.say("A long story. " * 20).result()
        before = engine.decoder.statistics().rows
        second = chat.say("More").result()
        # The last token of an answer is computed only when something follows it, so one moves to the next turn.
        assert engine.decoder.statistics().rows - before == len("[user]More[assistant]") + 10
    assert second.usage.cached_tokens == first.usage.prompt_tokens + 9
    assert said(chat) == ["Be brief", "A long story. " * 20, first.text, "More", second.text]


@pytest.mark.parametrize("options", [LETTERS, {"regex": "[a-z]{900}", "temperature": 1.0, "seed": 1}])
def test_interrupted_answer_keeps_only_what_was_heard(engines, options):
    engine = engines["plain"]
    chat, read = engine.conversation(**options), ""
    for delta in (first := chat.say("Tell a story")):
        if len(read := read + delta.text) > 8:
            break
    chat.interrupt(heard=5)
    second = chat.say("Wait", max_tokens=6)
    assert first.result().text == read
    answer = assert_answers_as_if_asked_anew(engine, chat, second, max_tokens=6, **options)
    assert said(chat) == ["Tell a story", read[:5], "Wait", answer.text]


def test_new_turn_ends_the_one_that_another_task_reads(engines):
    async def main():
        chat = engines["plain"].conversation(**LETTERS)
        first = await chat.say_async("One")
        await anext(first)
        reading = asyncio.create_task(first.result_async())
        second = await (await chat.say_async("Two", max_tokens=3)).result_async()
        assert (await reading).finish == "cancelled"
        assert said(chat) == ["One", (await reading).text, "Two", second.text]

    asyncio.run(main())


@pytest.mark.parametrize("family", ["qwen", "plain"])
def test_calls_results_and_changes_of_options_reach_the_next_prompt(engines, family):
    engine, options = engines[family], {"tools": TOOLS, "variables": {"enable_thinking": False}}
    chat = engine.conversation(**options)
    [call] = chat.say("Weather?", tool_choice={"name": "weather"}).result().tool_calls
    stream = chat.say(call.result({"sky": "grün"}), max_tokens=3, **LETTERS)
    assert_answers_as_if_asked_anew(engine, chat, stream, max_tokens=3, **LETTERS, **options)
    prompt = engine.tokenizer.decode(stream.prompt_ids)
    assert json.dumps(call.arguments, ensure_ascii=False) in prompt
    assert '{"sky": "grün"}' in prompt
    for change in {"tool_choice": "none"}, {"variables": {"topic": "art"}}:
        stream = chat.say("More", max_tokens=3, **change)
        assert_answers_as_if_asked_anew(engine, chat, stream, max_tokens=3, **options | change)


def test_turn_that_fails_is_forgotten(engines):
    engine = engines["plain"]
    chat = engine.conversation(max_tokens=3, **LETTERS)
    first = chat.say("One").result()
    for message, options in (
        ({"role": "assistant"}, {}),
        ("a" * 5000, {}),
        ("Two", {"top_count": 99}),
        ("Two", {"n": 2}),
    ):
        with pytest.raises(InvalidRequest):
            chat.say(message, **options)
    with pytest.raises(Exception, match="allow"):
        chat.say("Two", logit_bias=dict.fromkeys(range(VOCABULARY), -math.inf)).result()
    assert said(chat) == ["One", first.text]
    assert_answers_as_if_asked_anew(engine, chat, chat.say("Three"), max_tokens=3, **LETTERS)


def test_conversation_goes_on_in_a_new_process(engines):
    engine = engines.new("plain")
    chat = engine.conversation(max_tokens=3, **LETTERS)
    chat.say("One").result()
    engine.tokenizer._sandbox.close()
    assert_answers_as_if_asked_anew(engine, chat, chat.say("Two"), max_tokens=3, **LETTERS)


@pytest.fixture
def work(monkeypatch):
    """Counts the characters that are tokenised, and the bytes that go to the sandbox and back."""
    counts, tokenize, ask = {"tokenised": 0, "sent": 0}, _markers.tokenize, pool._Worker.ask

    def counted_tokenize(tokenizer, text, **options):
        counts["tokenised"] += len(text)
        return tokenize(tokenizer, text, **options)

    def counted_ask(worker, question):
        reply = ask(worker, question)
        counts["sent"] += len(question) + len(json.dumps(reply))
        return reply

    for module in _markers, _encoder, sys.modules[Tokenizer.__module__]:
        monkeypatch.setattr(module, "tokenize", counted_tokenize)
    monkeypatch.setattr(pool._Worker, "ask", counted_ask)
    return counts


@pytest.mark.parametrize("cache_tokens", [256, 4096])
def test_ten_times_the_turns_cost_at_most_25_times_the_work(engines, work, cache_tokens):
    """The small cache holds 15 turns but not 150, and the large one holds all."""
    template = "{% for m in messages %}<start_of_turn>{{ m.content }}{% endfor %}<start_of_turn>"
    engine, totals = engines.new("plain", template, cache_tokens=cache_tokens), []
    chat = engine.conversation(max_tokens=1, **LETTERS)
    work |= {"tokenised": 0, "sent": 0, "lines": 0}

    def count_line(*_):
        work["lines"] += 1
        return count_line

    for turn in range(150):
        sys.settrace(count_line)
        try:
            stream = chat.say(f"Turn {turn:03}")
        finally:
            sys.settrace(None)
        stream.result()
        totals.append(work | {"rows": engine.decoder.statistics().rows})
    assert len(chat.messages) + chat.dropped == 300
    assert (chat.dropped == 0) == (cache_tokens == 4096)
    assert {name for name, total in totals[149].items() if not 0 < total <= 25 * totals[14][name]} == set()


@pytest.mark.parametrize("template", ["{% for m in messages %}[{{ m.content }}{% endfor %}[", None])
def test_ten_times_the_long_turns_tokenise_at_most_25_times_the_text(tiny_model, work, template):
    """The tokenizer drops tabs, so the conversation has far more characters than the context tokens."""
    (tiny_model / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "bos_token": "["}))
    own, totals = Tokenizer(tiny_model), []
    prompt = ChatPrompt(own._encoder, own._template, own._format, [], None, grows=True)
    for turn in range(100):
        prompt.add([{"role": "user", "content": f"Turn{chr(9) * 2000}{turn:02}"}])
        totals.append(work["tokenised"])
    assert totals[99] <= 25 * totals[9]


@pytest.mark.parametrize("method", ["encode_raw", "encode_text", "encode_chat"])
def test_prompt_far_past_the_context_is_refused_without_tokenising_all_of_it(tiny_model, work, method):
    tokenizer, text = Tokenizer(tiny_model), "a" * 1_000_000
    with pytest.raises(PromptTooLong, match="context of 16384"):
        getattr(tokenizer, method)([{"role": "user", "content": text}] if method == "encode_chat" else text)
    assert work["tokenised"] < len(text) / 5
