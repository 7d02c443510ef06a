"""Runs `everkernel replicas` as a user does, and looks at its processes and sockets."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import httpx

_PATIENCE_SECONDS = 120
LONG = {"max_tokens": 64, "ignore_eos": True}
_ports = itertools.count(8000)


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return result


def sockets():
    """The local address and the process of every socket that listens or takes datagrams.

    The process is None for one that was opened, or whose process ended, while `ss` ran.
    """
    lines = subprocess.check_output(["ss", "-Hlntup"], text=True).splitlines()
    owners = [re.search(r"pid=(\d+)", line) for line in lines]
    return [(line.split()[4].rpartition(":")[0], at and int(at[1])) for line, at in zip(lines, owners, strict=True)]


def unroutable_attempts():
    """How often a process here has tried to reach anything but loopback."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    version_6 = Path("/proc/net/snmp6").read_text() if Path("/proc/net/snmp6").exists() else ""
    return int(values[names.index("OutNoRoutes")]) + sum(map(int, re.findall(r"Ip6OutNoRoutes\s+(\d+)", version_6)))


class Deployment:
    """`launcher` is a command that runs the rest of its arguments."""

    def __init__(self, folder, model, *words, port=None, launcher=(), **environment):
        self.port = port or next(_ports)
        self.temporary = folder / f"temporary-{self.port}-{uuid.uuid4().hex[:8]}"
        self.temporary.mkdir()
        self._log = self.temporary.with_suffix(".log")
        self._mark = f"EVERKERNEL_TEST={self.temporary}\0".encode()
        environment |= {"EVERKERNEL_TEST": self.temporary, "TMPDIR": self.temporary, "HOME": folder}
        self._hold = folder / "hold"
        paths = f"{Path(__file__).parent / 'hold'}:{os.environ['PYTHONPATH']}"
        environment |= {"TEST_HOLD": self._hold, "PYTHONPATH": paths}
        command = [*launcher, sys.executable, "-m", "everkernel", "replicas", "--model", model, "--name", "tiny"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, [*command, "--device", "cpu", "--port", self.port, *words])),
                env=os.environ | environment,
                stderr=log,
                # A shell starts background jobs with Ctrl-C ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=_PATIENCE_SECONDS, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.kill()
        self.process.wait()
        print(self.log)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, text, times=1):
        wait_until(lambda: self.log.count(text) >= times or self.process.poll() is not None)
        assert self.log.count(text) >= times

    def status(self):
        return self.process.wait(_PATIENCE_SECONDS)

    def workers(self):
        """From Dynamo's id to the process, for the latest start of each replica."""
        found = re.findall(r"Replica (\d+) is ready: process (\d+), worker (\d+)", self.log)
        return dict({number: (int(worker), int(process)) for number, process, worker in found}.values())

    def processes(self):
        """The command and all that it has started, however indirectly, and whoever their parent is now."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark in (folder / "environ").read_bytes():
                    found.append(int(folder.name))
        return found

    def post(self, messages, **fields):
        return self.client.post("/v1/chat/completions", json=_body(messages, fields))

    def chat(self, messages, **fields):
        response = self.post(messages, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    @contextlib.contextmanager
    def stream(self, messages, **fields):
        """Gives an iterator over the events. Leaving the block disconnects."""
        body = _body(messages, fields | {"stream": True, "stream_options": {"include_usage": True}})
        with self.client.stream("POST", "/v1/chat/completions", json=body) as response:
            assert response.status_code == 200
            yield (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))

    @contextlib.contextmanager
    def held_stream(self, messages, **fields):
        """Gives the events, and the process of their replica, which sends only the first tokens until `release`."""
        self._hold.touch()
        with self.stream(messages, **fields) as events:
            first = next(events)
            (taken,) = self._hold.parent.glob("hold.*")
            try:
                yield itertools.chain([first], events), int(taken.suffix[1:])
            finally:
                self.release()

    def release(self):
        for taken in self._hold.parent.glob("hold.*"):
            taken.unlink()

    def migrations(self):
        """How many answers the frontend has moved to another replica in their middle."""
        counts = re.findall(r'model_migration_total\{.*"ongoing_request".*\} (\d+)', self.client.get("/metrics").text)
        return sum(map(int, counts))


def _body(messages, fields):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return {"model": "tiny", "messages": messages, "nvext": {"extra_fields": ["worker_id"]}} | fields


def text_of(answer):
    return answer["choices"][0]["message"]["content"]


def worker_of(answer):
    return answer["nvext"]["worker_id"]["decode_worker_id"]


def joined(events):
    """The text of a stream, and the reasons that it gave for its end."""
    choices = [choice for event in events for choice in event["choices"]]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    return text, [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]
