"""Python processes that never outlive this one."""

import asyncio
import contextlib
import ctypes
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Mapping

_PR_SET_PDEATHSIG = 1


def ending(status: int) -> str:
    return f"ended with status {status}" if status >= 0 else f"ended by signal {-status} ({signal.strsignal(-status)})"


class Children:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._processes: list[Process] = []

    async def start(
        self, module: str, *words: str, settings: Mapping[str, str] | None = None, read_output: bool = False
    ) -> Process:
        prctl = ctypes.CDLL(None).prctl
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", module, *words),
            env={**self._environment, **(settings or {})},
            stdin=DEVNULL,
            stdout=PIPE if read_output else sys.stderr,
            start_new_session=True,  # The terminal's Ctrl-C is for this process alone.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL)),  # In case this process is killed.
        )
        self._processes = [*self._running(), process]
        return process

    async def terminate(self, seconds: float, only: Process | None = None) -> None:
        """Sends SIGTERM, and waits no longer than that."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(_end([only] if only else self._running(), signal.SIGTERM), seconds)

    async def kill(self) -> None:
        await _end(self._running(), signal.SIGKILL)

    def _running(self) -> list[Process]:
        return [process for process in self._processes if process.returncode is None]


async def _end(processes: list[Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            process.send_signal(number)
    await asyncio.gather(*(process.wait() for process in processes))
