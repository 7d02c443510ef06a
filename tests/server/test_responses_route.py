"""OpenAI's client against POST /v1/responses."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from running_server import MODEL, TIME, WEATHER, user
from scripted_model import GREETING, THOUGHT, TWO_CALLS

TOOLS = [{"type": "function", **function} for function in (WEATHER, TIME)]


def replay(events):
    """The last response of a stream, after checking that the events before it add up to its output."""
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    assert [event.output_index for event in events[2:-1]] == sorted(event.output_index for event in events[2:-1])
    assert events[-2].output_index == len(response.output) - 1
    for index, item in enumerate(response.output):
        added, *inner, done = (event for event in events[2:-1] if event.output_index == index)
        assert (added.type, added.item.id, added.item.status) == ("response.output_item.added", item.id, "in_progress")
        assert (done.type, done.item) == ("response.output_item.done", item)
        assert {event.item_id for event in inner} == {item.id}
        if item.type == "function_call":
            *deltas, end = inner
            assert "".join(event.delta for event in deltas) == end.arguments == item.arguments
            continue
        opened, *deltas, end, closed = inner
        assert (opened.part.text, closed.part.text) == ("", end.text)
        assert "".join(event.delta for event in deltas) == end.text == item.content[0].text
        if item.type == "message":
            assert sum(len(event.logprobs) for event in deltas) == len(item.content[0].logprobs)
    return response


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    def ask(given, **fields):
        if request.param == "whole":
            return client.responses.create(model=MODEL, input=given, **fields)
        return replay(list(client.responses.create(model=MODEL, input=given, stream=True, **fields)))

    return ask


def calls(response):
    return [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"]


def test_a_response_is_complete_and_not_stored(respond):
    response = respond("hello", store=True, metadata={"a": "b"})
    assert (response.output_text, response.status, response.output[0].status) == (GREETING, "completed", "completed")
    assert (response.store, response.metadata, response.temperature) == (False, {"a": "b"}, 0)
    assert response.usage.total_tokens == response.usage.input_tokens + 5


def test_instructions_and_parts_reach_the_template(respond, engine):
    given = [{"role": "developer", "content": "b"}, {"role": "user", "content": [{"type": "input_text", "text": "c"}]}]
    response = respond(given, instructions="a", max_output_tokens=16, temperature=1.5, extra_body={"seed": 1})
    messages = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}, *user("c")]
    expected = engine.generate(messages, max_tokens=16, temperature=1.5, seed=1).result()
    assert (response.output_text, response.usage.input_tokens) == (expected.text, expected.usage.prompt_tokens)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.temperature, response.instructions) == ("incomplete", 1.5, "a")


def test_a_response_gives_the_temperature_that_was_in_effect(respond, engine):
    response = respond("abc", top_p=0.9, max_output_tokens=16, extra_body={"seed": 1})
    expected = engine.generate(user("abc"), top_p=0.9, temperature=response.temperature, seed=1, max_tokens=16).result()
    assert (response.temperature, response.top_p, response.output_text) == (1, 0.9, expected.text)


def test_an_empty_answer_is_an_empty_message(respond):
    response = respond("hello", extra_body={"stop": "Hello"})
    assert ([item.type for item in response.output], response.output_text) == (["message"], "")


def test_reasoning_is_an_item_that_can_be_sent_back(respond, engine):
    first = respond("abc", reasoning={"effort": "medium", "summary": "auto"}, include=["reasoning.encrypted_content"])
    assert [(item.type, item.content[0].text) for item in first.output] == [
        ("reasoning", THOUGHT),
        ("message", GREETING),
    ]
    assert first.usage.output_tokens_details.reasoning_tokens > 0

    second = respond([*user("abc"), *first.output, *user("more")], max_output_tokens=8, reasoning={"effort": "none"})
    said = {"role": "assistant", "content": GREETING, "reasoning_content": THOUGHT}
    expected = engine.generate([*user("abc"), said, *user("more")], max_tokens=8).result()
    assert (second.output_text, second.usage.input_tokens) == (expected.text, expected.usage.prompt_tokens)


def test_calls_can_be_sent_back_with_their_outputs(respond, engine):
    first = respond("weather", tools=TOOLS, extra_body=TWO_CALLS)
    assert calls(first) == [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Rome"})]
    assert (first.status, [tool.name for tool in first.tools]) == ("completed", ["get_weather", "get_time"])
    outputs = [{"type": "function_call_output", "call_id": item.call_id, "output": "sunny"} for item in first.output]
    outputs[0]["name"] = "get_weather"
    second = respond([*user("weather"), *first.output, *outputs], tools=TOOLS, max_output_tokens=8)

    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls(first)]
    messages = [
        *user("weather"),
        {"role": "assistant", "tool_calls": made},
        *[{"role": "tool", "content": "sunny"}] * 2,
    ]
    expected = engine.generate(messages, tools=[WEATHER, TIME], max_tokens=8).result()
    assert (second.output_text, second.usage.input_tokens) == (expected.text, expected.usage.prompt_tokens)


def test_tool_choice_demands_or_forbids_a_call(respond):
    time = {"type": "function", "name": "get_time"}
    once = {"tools": TOOLS, "parallel_tool_calls": False, "max_output_tokens": 200}
    for choice in time, {"type": "allowed_tools", "mode": "required", "tools": [time]}:
        response = respond("weather", tool_choice=choice, **once)
        assert (calls(response), response.tool_choice.to_dict()) == ([("get_time", {})], choice)
    assert len(calls(respond("hello", tool_choice="required", **once))) == 1
    assert calls(respond("weather", tool_choice="none", **once)) == []


def test_log_probabilities_cover_every_token(respond, engine):
    scores = engine.generate(user("hello"), top_count=2).result().scores
    entries = respond("hello", include=["message.output_text.logprobs"], top_logprobs=2).output[0].content[0].logprobs
    got = [(bytes(entry.bytes), entry.logprob, len(entry.top_logprobs)) for entry in entries]
    assert got == [(score.bytes, score.log_probability, 2) for score in scores]


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]


def test_the_clients_helpers_parse_an_answer_under_a_schema(client):
    fields = {"model": MODEL, "input": "abc", "text_format": Verdict, "max_output_tokens": 200}
    whole = client.responses.parse(**fields)
    assert isinstance(whole.output_parsed, Verdict)
    with client.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == whole.output_parsed
    again = client.responses.create(model=MODEL, input=[*user("abc"), *whole.output, *user("hello")])
    assert again.output_text == GREETING


def test_a_failure_ends_the_stream_with_an_error_and_a_failed_response(server, respond):
    with pytest.raises(openai.APIError, match="NaN"):
        respond("fail")
    *_, error, failed = server.events("responses", input="fail")
    assert (error["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")
    assert failed["response"]["error"] == {"code": "server_error", "message": error["error"]["message"]}
