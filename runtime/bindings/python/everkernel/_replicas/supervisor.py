"""`everkernel replicas`: starts the workers and Dynamo's frontend, replaces a worker that dies, and ends them all."""

import asyncio
import contextlib
import os
import signal
import socket
import tempfile
from argparse import Namespace
from asyncio.subprocess import Process
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import httpx

from everkernel._checkpoint import Checkpoint
from everkernel._errors import UserError
from everkernel._interrupts import raising_at_ctrl_c
from everkernel._replicas.children import Children, ending
from everkernel._replicas.environment import DRAIN_SECONDS, LOOPBACK, deployment_environment
from everkernel._replicas.placement import place_replicas
from everkernel._streams import tell

_WORKER_OPTIONS = (
    "device",
    "dtype",
    "quantize",
    "compress",
    "draft",
    "draft_tokens",
    "draft_quantize",
    "kv_dtype",
    "page_size",
    "cache_tokens",
)
_DISCOVERY_SECONDS = 60


async def _first_of(*works: Coroutine[Any, Any, object]) -> None:
    """Returns or raises as the first of them does, and cancels the others."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Supervisor:
    def __init__(self, arguments: Namespace, model: Path, children: Children) -> None:
        self._arguments, self._model, self._children = arguments, model, children
        self._name = arguments.name or arguments.model
        self._placements = place_replicas(arguments.device, arguments.count, has_peers=arguments.etcd is not None)
        given = {name: getattr(arguments, name) for name in _WORKER_OPTIONS}
        options = {"model": model, "name": self._name, **given}
        self._words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
        self._frontend: Process | None = None

    async def run(self) -> None:
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        try:
            works = [terminated.wait(), self._keep_replicas()]
            await _first_of(*works, *([] if self._arguments.no_frontend else [self._run_frontend()]))
            if self._frontend is not None:  # It goes first, since the answers that it lets end need their replicas.
                await self._children.terminate(DRAIN_SECONDS + 1, only=self._frontend)
            await self._children.terminate(DRAIN_SECONDS)
        finally:
            await self._children.kill()

    async def _run_frontend(self) -> None:
        words = (f"--model={self._model}", f"--name={self._name}", f"--port={self._arguments.port}")
        self._frontend = await self._children.start("everkernel", "frontend", *words)
        raise UserError(f"Dynamo's frontend on port {self._arguments.port} {ending(await self._frontend.wait())}.")

    async def _keep_replicas(self) -> None:
        started = await asyncio.gather(*map(self._start_replica, range(len(self._placements))))
        if not self._arguments.no_frontend:
            url = f"http://{LOOPBACK}:{self._arguments.port}"
            try:
                await asyncio.wait_for(self._await_frontend(url, {name for _, name in started}), _DISCOVERY_SECONDS)
            except asyncio.TimeoutError:
                raise UserError("Dynamo's frontend does not take the model. DYN_LOG=info shows why.") from None
            tell(f"Serving {self._name} at {url}/v1")
        await asyncio.gather(*(self._replace(number, process) for number, (process, _) in enumerate(started)))
        raise UserError("No replica is left.")

    async def _start_replica(self, number: int) -> tuple[Process, int]:
        """Returns its process and its id in Dynamo, once it serves."""
        process = await self._children.start(
            "everkernel", "worker", *self._words, settings=self._placements[number], read_output=True
        )
        assert process.stdout is not None
        if not (line := await process.stdout.readline()):
            raise UserError(f"Replica {number} {ending(await process.wait())} before it could serve.")
        tell(f"Replica {number} is ready: process {process.pid}, worker {int(line)}")
        return process, int(line)

    async def _await_frontend(self, url: str, workers: set[int]) -> None:
        async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
            while True:
                with contextlib.suppress(httpx.HTTPError, KeyError):
                    known = {instance["instance_id"] for instance in (await client.get("/health")).json()["instances"]}
                    models = [model["id"] for model in (await client.get("/v1/models")).json()["data"]]
                    if workers <= known and self._name in models:
                        return
                await asyncio.sleep(0.1)

    async def _replace(self, number: int, process: Process) -> None:
        """Starts the replica again whenever it ends. Returns once that fails."""
        while True:
            tell(f"Replica {number} {ending(await process.wait())}. Starting it again.")
            try:
                process, _ = await self._start_replica(number)
            except UserError as error:
                tell(f"{error} It stays out.")
                return


def _require_free(port: int) -> None:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        raise UserError(f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. Give another --port.") from error


def supervise(arguments: Namespace) -> int:
    if (arguments.etcd is None) != (arguments.address is None):
        raise UserError("To span machines, give both --etcd and --address.")
    if arguments.no_frontend and arguments.etcd is None:
        raise UserError("With --no-frontend and without --etcd, nothing could reach the replicas.")
    if not arguments.no_frontend:
        _require_free(arguments.port)
    checkpoint = Checkpoint(arguments.model)
    checkpoint.fetch_weights()
    with raising_at_ctrl_c(), tempfile.TemporaryDirectory(prefix="everkernel-") as folder:
        children = Children(deployment_environment(Path(folder), arguments.etcd, arguments.address))
        asyncio.run(_Supervisor(arguments, checkpoint.folder, children).run())
    return 0
