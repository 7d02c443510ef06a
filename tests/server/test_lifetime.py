"""Clients that leave, a full queue, signals, a lost device, and the metrics."""

import contextlib
import http.client
import json
import signal
import subprocess
import sys

import openai
import pytest
from running_server import MODEL, PATIENCE, eventually, serve, user
from scripted_model import CONTEXT, GREETING

# Its answers are many times the cache, so it runs for far longer than any test.
ENDLESS = {"prompt": "abc", "max_tokens": CONTEXT, "n": 128}

# While a file exists, no answer is read, so none can end.
GATE = """
import asyncio, os
from everkernel.text import Stream
read = Stream.__anext__
async def read_when_open(stream):
    while os.path.exists({path!r}):
        await asyncio.sleep(0.01)
    return await read(stream)
Stream.__anext__ = read_when_open
"""

# Once a file exists, the device is stuck in a task for good.
HANG = """
import functools, os, threading
import everkernel as ek
from everkernel import _setup
wait = lambda *_: os.path.exists({path!r}) and threading.Event().wait()
hang = ek.TaskType("Hang", source=";", arguments=dict(logits=ek.InOut("f4")), tiles=lambda *_: 1, cpu=wait)
_setup.Runtime = functools.partial(ek.Runtime, sms=1, deadline=2)
_setup.Decoder = functools.partial(ek.Decoder, before_sampling=lambda graph, to: graph.add(hang(logits=to.logits)))
"""


def response_of(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_request(server, stream):
    server.wait_until_idle()
    left, tokens = server.metric("requests_total", status="499"), server.metric("generated_tokens_total")
    with server.begin("completions", stream=stream, **ENDLESS):
        # The first answer waits too, until the Decoder's thread wakes.
        eventually(lambda: server.metric("running_answers") > 0 and server.metric("waiting_answers") > 0)
        assert server.metric("free_cache_pages") < server.metric("cache_pages")
    server.wait_until_idle()
    assert server.metric("requests_total", status="499") == left + 1
    assert server.metric("generated_tokens_total") - tokens < 128 * CONTEXT / 4


def test_a_client_that_leaves_in_the_middle_of_its_body_gives_up_its_place(server):
    with server.begin("completions", prompt="abc", withhold=5):
        eventually(lambda: server.metric("open_answers") == 1)
    server.wait_until_idle()


def test_the_metrics_count_what_was_done(server):
    names = ["prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count", "queue_seconds_count"]

    def counts():
        server.wait_until_idle()
        answered = server.metric("requests_total", route="/v1/completions", status="200")
        return [answered, server.metric("requests_total", status="400"), *map(server.metric, names)]

    before = counts()
    server.post("completions", prompt="abcde", max_tokens=7)
    server.events("completions", prompt="abcde", max_tokens=7)
    server.post("responses")
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 1, 10, 14, 2, 2]


def test_a_full_server_refuses_more_and_sigterm_lets_what_it_holds_end(scripted, tmp_path):
    gate = tmp_path / "gate"
    prelude = GATE.format(path=str(gate)) + "from everkernel.server import _body; _body.BODY_SECONDS = 2"
    with (
        serve(scripted, "--max-running", 2, "--max-queue", 1, prelude=prelude) as server,
        contextlib.ExitStack() as held,
    ):
        assert server.post("completions", prompt="abc", n=4).json()["error"]["param"] == "n"
        with server.begin("completions", prompt="abc", withhold=5) as stalled:
            assert response_of(stalled).status == 408

        gate.touch()
        client = held.enter_context(server.client())
        stream = client.chat.completions.create(model=MODEL, messages=user("hello"), stream=True)
        assert server.post("completions", prompt=["abc", "def", "ghi"]).status_code == 429
        whole = held.enter_context(server.begin("chat/completions", messages=user("hello"), n=2))
        eventually(lambda: server.metric("open_answers") == 3)
        with pytest.raises(openai.RateLimitError) as raised:
            client.responses.create(model=MODEL, input="hello")
        assert raised.value.response.headers["retry-after"] == "1"
        assert server.http.get("/health").status_code == 200

        server.process.terminate()
        eventually(lambda: "Stopping" in server.log())
        server.process.terminate()
        # Long enough for anything that would cut a stream at the signal.
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(1.5)
        with pytest.raises(ConnectionRefusedError):
            server.connect()
        gate.unlink()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == GREETING
        assert [choice["message"]["content"] for choice in json.load(response_of(whole))["choices"]] == [GREETING] * 2
        server.process.wait(PATIENCE)


def test_a_second_ctrl_c_does_not_wait(scripted):
    with serve(scripted, "--cache-tokens", 8192, status=130) as server, server.begin("completions", **ENDLESS):
        eventually(lambda: server.metric("running_answers") > 0)
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: "Stopping" in server.log())
        server.process.send_signal(signal.SIGINT)
        server.process.wait(PATIENCE)


def test_a_lost_device_shows_in_health_and_ends_the_process(scripted, tmp_path):
    trap = tmp_path / "trap"
    with serve(scripted, prelude=HANG.format(path=str(trap)), status=1) as server:
        assert server.post("completions", prompt="abc", max_tokens=1).status_code == 200
        assert server.http.get("/health").status_code == 200
        trap.touch()
        assert server.events("chat/completions", messages=user("hello"))[-1]["error"]["code"] == "device_lost"
        health, refused = server.http.get("/health"), server.post("completions", prompt="abc")
        assert (health.status_code, health.json()) == (503, {"status": "device_lost"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "device_lost")
        server.process.wait(PATIENCE)
        assert "Hang" in server.log()


def test_without_the_extra_the_command_names_it():
    program = "import sys; sys.modules['starlette'] = None; from everkernel._command import main; sys.exit(main())"
    words = ["serve", "--port", "0"]
    ended = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True, timeout=PATIENCE)
    assert (ended.returncode, "[server]" in ended.stderr, "Traceback" in ended.stderr) == (1, True, False)
