"""The caller's side: a process for each question that is open at one time, so that a slow one delays no other."""

import contextlib
import json
import signal
import subprocess
import sys
import weakref
from typing import Any

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from everkernel._sandbox.process import serve; serve()"


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:
        pass  # Leaving closes its pipes.
    process.wait()


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # A terminal's Ctrl-C is not meant for it.
        )
        self.stop = weakref.finalize(self, _stop, self._process)

    def ask(self, question: bytes) -> tuple[str, Any]:
        process, reply = self._process, b""
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(question)
                process.stdin.flush()
            reply = process.stdout.readline()
        finally:
            # After Ctrl-C, the reply would be taken for that to the next question.
            if not reply.endswith(b"\n"):
                self.stop()
        if not self.stop.alive:
            return "time" if process.returncode == -signal.SIGPROF else "ended", process.returncode
        outcome, value = json.loads(reply)
        return outcome, value


class Sandbox:
    def __init__(self) -> None:
        self._idle: list[_Worker] = []

    def ask(self, job: str, *arguments: object) -> tuple[str, Any]:
        """The outcome and its value. Beside the job's own outcomes there are "time", "memory" and "ended"."""
        question = json.dumps([job, *arguments]).encode() + b"\n"
        try:
            # The one used last most likely remembers the conversation.
            worker = self._idle.pop()
        except IndexError:
            worker = _Worker()
        reply = worker.ask(question)
        if worker.stop.alive:
            self._idle.append(worker)
        return reply

    def close(self) -> None:
        self._idle.clear()
