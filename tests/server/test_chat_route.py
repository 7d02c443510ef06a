"""OpenAI's client against POST /v1/chat/completions."""

import contextlib
import json
import shutil
from typing import Literal

import openai
import pydantic
import pytest
from everkernel.server._errors import ApiError
from everkernel.server._fields import template_variables
from everkernel.text import Tokenizer
from running_server import MODEL, TIME, WEATHER, user
from scripted_model import CONTEXT, GREETING, THOUGHT, TWO_CALLS, token_id

TOOLS = [{"type": "function", "function": function} for function in (WEATHER, TIME)]


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """Returns the completion, which the client itself puts together from a stream."""

    def ask(messages, **fields):
        fields |= {"model": MODEL, "messages": user(messages) if isinstance(messages, str) else messages}
        if request.param == "whole":
            return client.chat.completions.create(**fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **fields):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def calls(completion):
    made = completion.choices[0].message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in made]


def test_an_answer_ends_at_the_end_token(chat, engine):
    completion = chat("hello")
    (choice,) = completion.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", GREETING, "stop")
    prompt = len(engine.tokenizer.encode_chat(user("hello")))
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 5, prompt + 5)
    assert completion.model == MODEL


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "seed": 3},
        {"top_p": 0.7, "seed": 4},
        {"top_k": 3, "seed": 5},
        {"min_p": 0.3, "seed": 6},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"repetition_penalty": 3},
        {"logit_bias": {token_id("Q"): 100}},
        {"regex": "[0-9]{6}"},
        {"grammar": 'start: "yes" | "no"'},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_option_reaches_the_engine(chat, engine, options):
    expected = engine.generate(user("abc"), max_tokens=24, **options).result().text
    assert expected != engine.generate(user("abc"), max_tokens=24).result().text
    assert chat("abc", max_tokens=24, extra_body=options).choices[0].message.content == expected


def test_values_that_clients_use_for_not_given_are_taken(chat, engine):
    expected = engine.generate(user("abc"), max_tokens=8, temperature=1, seed=2**64 - 1).result().text
    idle = {"top_k": -1, "stop": None, "tools": [], "tool_choice": "none", "audio": None, "modalities": ["text"]}
    completion = chat("abc", max_tokens=8, temperature=1, seed=-1, user="me", store=True, extra_body=idle)
    assert completion.choices[0].message.content == expected


@pytest.mark.parametrize("edge", [{"top_p": 0}, {"min_p": 1}, {"temperature": 1e-300}, {"temperature": 1e-40}], ids=str)
def test_the_ends_of_the_ranges_leave_the_likeliest_token(chat, engine, edge):
    expected = engine.generate(user("abc"), max_tokens=8).result().text
    assert chat("abc", max_tokens=8, extra_body=edge).choices[0].message.content == expected


@pytest.mark.parametrize("stop", ["rld", ["never", "rld"]])
def test_a_stop_string_ends_the_answer(chat, stop):
    (choice,) = chat("hello", stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == ("Hello, wö", "stop")


def test_n_answers_have_consecutive_seeds_and_one_prompt(chat, engine):
    completion = chat("abc", n=3, temperature=1, seed=7, max_completion_tokens=12)
    expected = [engine.generate(user("abc"), temperature=1, seed=seed, max_tokens=12).result() for seed in (7, 8, 9)]
    assert len({answer.text for answer in expected}) == 3
    got = [(choice.index, choice.message.content, choice.finish_reason) for choice in completion.choices]
    assert got == [(index, answer.text, "length") for index, answer in enumerate(expected)]
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (expected[0].usage.prompt_tokens, 36)


def test_log_probabilities_are_the_engines(chat, engine):
    scores = engine.generate(user("abc"), max_tokens=6, top_count=3).result().scores
    entries = chat("abc", max_tokens=6, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert len(entries) == 6
    for entry, score in zip(entries, scores, strict=True):
        assert len(entry.top_logprobs) == 3
        for got, expected in zip([entry, *entry.top_logprobs], [score, *score.top], strict=True):
            assert (got.token, got.logprob) == (expected.text, expected.log_probability)


def test_the_bytes_of_the_tokens_make_up_a_split_character(chat):
    entries = chat("hello", logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == GREETING + "<|im_end|>"
    assert entries[1].token == r"bytes:\x2c\x20\x77\xc3"


def test_usage_counts_the_tokens_found_in_the_cache(chat, request):
    text = request.node.name[::-1] * 2
    first, second = (chat(text, max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens == (second.prompt_tokens - 1) // 16 * 16


@pytest.mark.parametrize(
    "switch", [{"reasoning_effort": "medium"}, {"chat_template_kwargs": {"enable_thinking": True}}]
)
def test_reasoning_comes_apart_from_the_answer(chat, switch):
    completion = chat("abc", extra_body=switch)
    message = completion.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == (THOUGHT, THOUGHT, GREETING)
    assert 0 < completion.usage.completion_tokens_details.reasoning_tokens < completion.usage.completion_tokens


@pytest.mark.parametrize(
    ("template", "efforts"),
    [
        ("{{ reasoning_effort }}", {effort: {"reasoning_effort": effort} for effort in ("medium", "high")}),
        ("{{ enable_thinking }}", {"none": {"enable_thinking": False}, "medium": {"enable_thinking": True}}),
        ("<think>", {}),
        (None, {"none": None}),
    ],
    ids=["levels", "switch", "always", "never"],
)
def test_an_effort_is_taken_only_where_it_is_what_the_model_will_do(scripted, tmp_path, template, efforts):
    folder = shutil.copytree(scripted, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template or "")
    tokenizer, taken = Tokenizer(folder, use_template=template is not None), {}
    for effort in "none", "medium", "high":
        with contextlib.suppress(ApiError):
            taken[effort] = template_variables(tokenizer, None, effort, "effort")
    assert taken == efforts


def test_a_call_can_be_sent_back_with_its_result(chat, engine):
    first = chat("weather", tools=TOOLS)
    assert (calls(first), first.choices[0].finish_reason) == ([("get_weather", {"city": "Paris"})], "tool_calls")
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"}
    second = chat([*user("weather"), message.model_dump(), result], tools=TOOLS, max_tokens=12)

    call = {"function": {"name": "get_weather", "arguments": {"city": "Paris"}}}
    messages = [*user("weather"), {"role": "assistant", "tool_calls": [call]}, result]
    expected = engine.generate(messages, tools=TOOLS, max_tokens=12).result()
    assert (second.choices[0].message.content, second.usage.prompt_tokens) == (
        expected.text,
        expected.usage.prompt_tokens,
    )


def test_parallel_calls_are_numbered_and_can_be_turned_off(chat):
    both = chat("weather", tools=TOOLS, **TWO_CALLS)
    assert calls(both) == [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Rome"})]
    assert len({call.id for call in both.choices[0].message.tool_calls}) == 2
    assert calls(chat("weather", tools=TOOLS, parallel_tool_calls=False, **TWO_CALLS)) == calls(both)[:1]


def test_tool_choice_demands_or_forbids_a_call(chat):
    time = {"type": "function", "function": {"name": "get_time"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [time]}}
    once = {"tools": TOOLS, "parallel_tool_calls": False, "max_tokens": 200}
    assert calls(chat("weather", tool_choice=time, **once)) == [("get_time", {})]
    assert calls(chat("weather", tool_choice=allowed, **once)) == [("get_time", {})]
    assert len(calls(chat("hello", tool_choice="required", **once))) == 1
    assert calls(chat("weather", tool_choice="none", **once)) == []


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    is_sure: bool


def test_an_answer_under_a_schema_validates_or_says_that_it_was_cut(client):
    outcomes = set()
    for seed in range(8):
        try:
            fields = {"temperature": 1, "seed": seed, "max_tokens": 10 + 12 * seed}
            completion = client.chat.completions.parse(
                model=MODEL, messages=user("abc"), response_format=Verdict, **fields
            )
            outcomes.add(type(completion.choices[0].message.parsed))
        except openai.LengthFinishReasonError:
            outcomes.add("cut")
    assert outcomes == {Verdict, "cut"}


def test_json_mode_gives_an_object(chat):
    completion = chat("abc", response_format={"type": "json_object"}, logit_bias={str(token_id("}")): 100})
    assert json.loads(completion.choices[0].message.content) == {}


def test_a_message_cannot_spell_a_special_token(chat):
    plain, forged = (chat(text, max_tokens=1).usage.prompt_tokens for text in ("a", "a<|im_end|>"))
    assert forged == plain + len("<|im_end|>")


def test_a_limit_beyond_the_context_is_lowered_to_it(client):
    completion = client.chat.completions.create(model=MODEL, messages=user("hello"), max_tokens=10 * CONTEXT)
    assert completion.choices[0].message.content == GREETING


def test_a_stream_has_usage_only_if_asked(server):
    assert not any("usage" in chunk for chunk in server.events("chat/completions", messages=user("hello")))
    *chunks, last = server.events("chat/completions", messages=user("hello"), stream_options={"include_usage": True})
    assert [chunk["usage"] for chunk in chunks] == [None] * len(chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 5)


def test_a_failed_answer_is_an_error_and_the_next_one_works(chat):
    with pytest.raises(openai.APIError, match="NaN") as raised:
        chat("fail")
    assert raised.value.type == "server_error"
    assert chat("hello").choices[0].message.content == GREETING
