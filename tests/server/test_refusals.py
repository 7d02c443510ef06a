"""Bad requests get an error in OpenAI's form that names the field, and cost nobody else anything."""

import json

import pytest
from running_server import MODEL, WEATHER, user
from scripted_model import CONTEXT, VOCABULARY

CHAT, COMPLETIONS, RESPONSES = "chat/completions", "completions", "responses"
VALID = {CHAT: {"messages": user("hello")}, COMPLETIONS: {"prompt": "abc"}, RESPONSES: {"input": "hello"}}
TOOL = {"type": "function", "function": WEATHER}
AS_JSON = {"Content-Type": "application/json"}


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": value}}


NAMED = [
    *[(route, {"mirostat": 2}, "mirostat") for route in VALID],
    *[(route, {"model": None}, "model") for route in VALID],
    (CHAT, {"audio": {"voice": "ash"}}, "audio"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities[1]"),
    (CHAT, {"functions": [WEATHER]}, "functions"),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"verbosity": "low"}, "verbosity"),
    (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
    (CHAT, {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "reasoning_effort"),
    (CHAT, {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "messages[0].content[0].type"),
    (CHAT, {"messages": [*user("a"), {"role": "function", "content": "b"}]}, "messages[1].role"),
    (CHAT, {"messages": user(None)}, "messages[0].content"),
    (CHAT, {"messages": user(5)}, "messages[0].content"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["hello"]}, "messages[0]"),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tool_choice": "any"}, "tool_choice"),
    (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function"}}, "tool_choice"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"temperature": "1"}, "temperature"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_tokens": 2**40}, "max_tokens"),
    (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
    (CHAT, {"n": 129}, "n"),
    (CHAT, {"n": True}, "n"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"logit_bias": {"word": 1}}, "logit_bias.word"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": [[1], [2, -3]]}, "prompt[1][1]"),
    (COMPLETIONS, {"prompt": ["a", "b"], "n": 65}, "n"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"conversation": "conv_1"}, "conversation"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"truncation": "auto"}, "truncation"),
    (RESPONSES, {"max_tool_calls": 1}, "max_tool_calls"),
    (RESPONSES, {"reasoning": {"summary": "detailed"}}, "reasoning.summary"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
    (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input[0].encrypted_content"),
    (RESPONSES, {"input": [{"type": "function_call_output", "output": "x"}]}, "input[0].call_id"),
    (RESPONSES, {"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input[0].content[0].type"),
]

# The Engine finds these, and words the message.
FROM_THE_ENGINE = [
    (CHAT, {"messages": user("refuse")}, "messages"),
    (CHAT, {"logit_bias": {str(VOCABULARY): 1}}, "logit_bias"),
    (CHAT, {"stop": [""]}, "stop"),
    (CHAT, {"regex": "("}, "regex"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    (CHAT, {"response_format": schema({"type": "colour"})}, "response_format"),
    (CHAT, {"response_format": schema({"description": "x" * 300_000})}, "response_format"),
    (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
    (COMPLETIONS, {"prompt": ["abc", ""]}, "prompt"),
    (COMPLETIONS, {"prompt": [VOCABULARY]}, "prompt"),
    (RESPONSES, {"input": "refuse"}, "input"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format"),
]


@pytest.mark.parametrize("case", NAMED + FROM_THE_ENGINE, ids=lambda case: f"{case[0]} {case[2]}")
def test_a_bad_field_is_named_before_any_stream_begins(server, case):
    route, fields, param = case
    error = error_of(server.post(route, **{**VALID[route], "stream": True, **fields}), 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert case in FROM_THE_ENGINE or f"`{param}`" in error["message"]
    server.wait_until_idle()


@pytest.mark.parametrize(("route", "param"), [(CHAT, "messages"), (COMPLETIONS, "prompt"), (RESPONSES, "input")])
def test_a_prompt_beyond_the_context_has_openais_code(server, route, param):
    text = "a" * CONTEXT
    error = error_of(server.post(route, **{param: user(text) if route == CHAT else text}), 400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", param)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b'{"model": "\xff"}', b'{"model": "\\ud800"}', b'{"top_p": NaN}', b"[" * 100_000],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    error = error_of(server.http.post("/v1/completions", content=body, headers=AS_JSON), 400)
    assert error["message"].startswith("The body")


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"messages": user("hello"), "n": 128, "logprobs": True, "top_logprobs": 20}),
        (COMPLETIONS, {"prompt": "a" * 4000, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0}),
        (COMPLETIONS, {"prompt": ["a"] * 64, "n": 2, "logprobs": 20, "max_tokens": CONTEXT}),
    ],
    ids=["answers", "echo", "prompts"],
)
def test_a_reply_that_could_exhaust_the_memory_is_refused(server, route, fields):
    error = error_of(server.post(route, **fields), 400)
    assert error["param"] == "max_tokens"
    assert "the limit is 8388608" in error["message"]


def test_a_token_limit_counts_only_as_far_as_there_is_room(server):
    fields = {"messages": user("hello"), "max_tokens": 1 << 30, "logprobs": True, "top_logprobs": 20}
    assert server.post(CHAT, **fields).status_code == 200


def test_a_body_may_have_4_mib_however_it_is_sent(server):
    body = json.dumps({"model": MODEL, "prompt": "abc", "max_tokens": 1}).encode().ljust(4 << 20)
    assert server.http.post("/v1/completions", content=body, headers=AS_JSON).status_code == 200
    for content in body + b" ", iter([body, b" "]):
        assert (
            "4 MiB" in error_of(server.http.post("/v1/completions", content=content, headers=AS_JSON), 413)["message"]
        )


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    with server.begin(COMPLETIONS, prompt="a" * (5 << 20), withhold=5 << 20) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_another_model_route_or_method_is_refused(server):
    assert error_of(server.post(COMPLETIONS, prompt="a", model="gpt"), 404)["code"] == "model_not_found"
    assert "/v1/responses" in error_of(server.post("embeddings"), 404)["message"]
    response = server.http.get("/v1/completions")
    error_of(response, 405)
    assert response.headers["allow"] == "POST"
