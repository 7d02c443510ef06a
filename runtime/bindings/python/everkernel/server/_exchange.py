"""One request to generate, from its headers to the last byte of its answer."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine, Mapping

from sse_starlette import EventSourceResponse
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from everkernel._errors import Error
from everkernel.server._answers import Answers
from everkernel.server._body import read_body
from everkernel.server._errors import ApiError, device_lost, from_library, unexpected
from everkernel.server._json import END_OF_STREAM, json_response
from everkernel.server._reply import Reply
from everkernel.server._service import Service

logger = logging.getLogger("everkernel.server")

# The usual status in a log for a client that left. It is never sent.
_CLIENT_LEFT = 499


async def _unless_client_leaves(receive: Receive, work: Coroutine[None, None, None]) -> None:
    async def leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    tasks = [asyncio.create_task(work), asyncio.create_task(leaving())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome


class _Exchange:
    def __init__(self, service: Service, reply_type: type[Reply], request: Request) -> None:
        self._service, self._reply_type, self._request = service, reply_type, request
        self._answers = Answers(service.engine, service.metrics)
        self._fields: Mapping[str, str] = {}
        self.status = _CLIENT_LEFT

    async def respond(self, held: contextlib.ExitStack) -> Response:
        """Raises only if the client leaves. What the response needs until it has been sent goes into `held`."""
        try:
            return await self._begin(held)
        except ClientDisconnect:
            raise
        except Exception as error:
            held.close()
            return self._explain(error).response()

    async def _begin(self, held: contextlib.ExitStack) -> Response:
        service, receive = self._service, self._request.receive
        scope = service.access.admit(self._request)
        service.require_device()
        resize = held.enter_context(service.capacity.reserve())
        held.callback(self._answers.close)

        body = await read_body(self._request, self._reply_type.body_type)
        service.require_model(body.model)
        reply = self._reply_type(body, service.engine)
        self._fields = reply.fields
        resize(len(reply.prompts) * reply.options.get("n", 1))
        options = {**reply.options, "scope": scope, "speculate": service.speculate}
        await _unless_client_leaves(receive, self._answers.start(reply.prompts, options, echo=reply.echo))

        if body.stream:
            # Left to itself, it would cut the stream at SIGTERM.
            return EventSourceResponse(self._events(reply), sep="\n", shutdown_grace_period=math.inf)
        await _unless_client_leaves(receive, self._finish())
        # With log-probabilities, it can be megabytes.
        response = await run_in_threadpool(lambda: json_response(reply.whole(self._answers.streams)))
        self.status = 200
        return response

    async def _finish(self) -> None:
        async for _ in self._answers.batches():
            pass

    async def _events(self, reply: Reply) -> AsyncIterator[bytes]:
        streams = self._answers.streams
        try:
            if events := b"".join(reply.first_events()):
                yield events
            async for batch in self._answers.batches():
                each = (event for prompt, delta in batch for event in reply.events(prompt, streams[prompt], delta))
                if events := b"".join(each):
                    yield events
            events = b"".join(reply.last_events(streams))
            self.status = 200
        except Exception as error:
            events = b"".join(reply.error_events(self._explain(error)))
        yield events + END_OF_STREAM

    def _explain(self, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            explained = error
        elif not isinstance(error, Error):
            logger.error("A request ran into an unexpected error.", exc_info=error)
            explained = unexpected()
        elif cause := self._service.engine.decoder.device_error():
            explained = device_lost(cause)
        elif (explained := from_library(error, self._fields)).status >= 500:
            logger.error("A request failed: %s", error)
        self.status = explained.status
        return explained


class GenerationEndpoint:
    """An ASGI application, so that a request's place and its answers are given up however the response ends."""

    def __init__(self, service: Service, route: str, reply_type: type[Reply]) -> None:
        self._service, self._route, self._reply_type = service, route, reply_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        exchange = _Exchange(self._service, self._reply_type, Request(scope, receive))
        try:
            with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as held:
                response = await exchange.respond(held)
                await response(scope, receive, send)
        finally:
            self._service.metrics.requests.labels(self._route, exchange.status).inc()
            # Nothing that the client wrote is logged: even its URL might hold a key.
            logger.info("POST %s %d in %.3f s", self._route, exchange.status, time.perf_counter() - start)
