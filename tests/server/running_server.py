"""`everkernel serve` in a process of its own, on a free port of the loopback address."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

MODEL = "tiny/model"
PATIENCE = 120

WEATHER = {
    "name": "get_weather",
    "description": "Today's weather.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
TIME = {"name": "get_time", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}


def user(text):
    return [{"role": "user", "content": text}]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        eventually(lambda: "/v1\n" in self.log() or process.poll() is not None)
        assert process.poll() is None, self.log()
        self.port = int(re.search(r"Serving on http://127\.0\.0\.1:(\d+)/v1", self.log())[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    def log(self):
        return self._log.read_text()

    def client(self, key="none"):
        """It checks each response against its own types."""
        direct = openai.DefaultHttpxClient(trust_env=False)
        options = {"max_retries": 0, "timeout": PATIENCE, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, http_client=direct, **options)

    def post(self, route, **fields):
        return self.http.post(f"/v1/{route}", json={"model": MODEL, **fields})

    def events(self, route, **fields):
        """The data of a stream, which must end as clients expect."""
        response = self.post(route, stream=True, **fields)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *data, last = (line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: "))
        assert last == "[DONE]"
        return [json.loads(each) for each in data]

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def begin(self, route, *, withhold=0, **fields):
        """Sends a request, but for its last `withhold` bytes, and returns its socket."""
        body = json.dumps({"model": MODEL, **fields})
        headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        connection = self.connect()
        connection.sendall(f"POST /v1/{route} HTTP/1.1\r\n{headers}\r\n\r\n{body[: len(body) - withhold]}".encode())
        return connection

    def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.http.get("/metrics").text) for s in family.samples
        )
        values = [s.value for s in samples if s.name == f"everkernel_{name}" and labels.items() <= s.labels.items()]
        assert values or labels, f"There is no metric {name}."
        return sum(values)

    def wait_until_idle(self):
        eventually(lambda: self.metric("open_answers") == self.metric("running_answers") == 0)
        eventually(lambda: self.metric("free_cache_pages") == self.metric("cache_pages"))


@contextlib.contextmanager
def serve(folder, *words, prelude="", environment=(), status=0):
    """`prelude` is Python that runs before the command. In the end it gets SIGTERM, and must exit with `status`."""
    program = f"{prelude}\nfrom everkernel._command import main\nraise SystemExit(main())"
    words = ["serve", "--model", folder, "--name", MODEL, "--device", "cpu", "--port", 0, *words]
    variables = {name: value for name, value in os.environ.items() if name != "EVERKERNEL_API_KEYS"} | dict(environment)
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-c", program, *map(str, words)]
        with subprocess.Popen(command, stdout=log, stderr=log, env=variables) as process:
            try:
                server = Server(process, Path(log.name))
                with server.http:
                    yield server
                process.terminate()
                assert process.wait(PATIENCE) == status, server.log()
                assert "Traceback" not in server.log(), server.log()
            finally:
                process.kill()
