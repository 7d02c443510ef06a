"""The server's socket, and its life until a signal or the loss of the device."""

import gc
import logging
import os
import signal
import socket
import time
from types import FrameType
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.types import ASGIApp

from everkernel._decoder import Decoder
from everkernel._interrupts import INTERRUPTED

logger = logging.getLogger("everkernel.server")

# For so long /health tells of a lost device, before the process exits.
LOST_SECONDS = 5
# A client that takes no byte for so long has gone, and must not keep its place or hold up the exit.
STALL_SECONDS = 60


def listen(host: str = "127.0.0.1", port: int = 8000) -> socket.socket:
    """A socket for `run`. Clients that come before then wait."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # Connections inherit these. Without the first, a token could wait 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    return listener


def configure(app: ASGIApp, **more: Any) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http="h11",  # The other parser has no limit on headers.
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than clients and proxies keep theirs, or one could send a request just as its connection closes.
        timeout_keep_alive=75,
        **more,
    )


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, decoder: Decoder) -> None:
        super().__init__(config)
        self._decoder = decoder
        self._lost_at: float | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            logger.info("Serving on http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            os._exit(INTERRUPTED)
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        if self._lost_at is None and (cause := self._decoder.device_error()):
            self._lost_at = time.monotonic()
            logger.critical("The device is lost, so the server exits in %d s. %s", LOST_SECONDS, cause)
        if self._lost_at is not None and time.monotonic() - self._lost_at >= LOST_SECONDS:
            _exit_without_device()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Stopping once the running answers have ended. Ctrl-C stops at once.")
        await super().shutdown(sockets)
        if cause := self._decoder.device_error():
            logger.critical("The device is lost. %s", cause)
            _exit_without_device()


def _exit_without_device() -> None:
    # An orderly end would wait for a kernel that may never return.
    os._exit(1)


def run(app: Starlette, listener: socket.socket) -> None:
    """Serves an application of `create_app` until SIGTERM or Ctrl-C, and returns when its answers have ended.

    If the device is lost, it ends the process with status 1.
    """
    # Or all streams would pause whenever the collector walks through the modules and the tokenizer.
    gc.freeze()
    try:
        _Server(configure(app), app.state.engine.decoder).run([listener])
    finally:
        gc.unfreeze()
