"""Passes HTTP requests on to Dynamo. It is there for the fields that Dynamo would drop before any hook sees them."""

import contextlib
import json

import anyio
import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from everkernel._errors import InvalidArgument
from everkernel._replicas.options import refuse
from everkernel.server._access import Access
from everkernel.server._body import read_bytes
from everkernel.server._errors import ApiError

_LOST_IN_COMPLETIONS = ("logit_bias", "suffix")
_LOST_IN_CHATS = ("stop_token_ids", "detokenize", "allowed_token_ids", "bad_words_token_ids", "logprob_token_ids")
_OF_ONE_CONNECTION = {b"connection", b"content-length", b"transfer-encoding", b"keep-alive", b"expect"}


def _admit(request: Request, path: str) -> None:
    try:
        if path != "/health":
            Access((), allow_unauthenticated=False).admit(request)
    except ApiError as error:
        message = "The frontend has no key, so it takes only requests with no `Origin`, and a `Host` on loopback."
        raise ApiError(error.status, error.code, message) from error
    if path.startswith("/v1/responses"):
        message = "Replicas do not serve `/v1/responses`, since Dynamo drops fields there. Use `/v1/chat/completions`."
        raise ApiError(404, "unknown_url", message)


def _checked_body(body: bytes, path: str) -> bytes:
    if not body:
        return b""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"The body is not valid JSON: {error}.") from error
    if not isinstance(fields, dict) or not isinstance(extensions := fields.get("nvext") or {}, dict):
        raise InvalidArgument("The body, and its `nvext`, must be JSON objects.")
    lost = _LOST_IN_COMPLETIONS if path == "/v1/completions" else _LOST_IN_CHATS
    refuse([name for name in lost if fields.get(name) not in (None, {}, [], "")])
    if (salt := fields.pop("cache_salt", None)) is not None:
        fields["nvext"] = extensions | {"cache_salt": extensions.get("cache_salt") or salt}
    return json.dumps(fields).encode()


def _passed_on(headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(name.lower(), value) for name, value in headers if name.lower() not in _OF_ONE_CONNECTION]


def _refusal(status: int, cause: object) -> JSONResponse:
    return JSONResponse({"message": str(cause), "code": status}, status)


class Gate:
    def __init__(self, dynamo: str) -> None:
        self._dynamo = httpx.URL(dynamo)
        self._transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            query = b"?" + scope["query_string"] if scope["query_string"] else b""
            url = self._dynamo.copy_with(raw_path=scope["raw_path"] + query)
            _admit(incoming := Request(scope, receive), url.path)
            body = _checked_body(await read_bytes(incoming), url.path)
        except ApiError as error:
            return await _refusal(error.status, error)(scope, receive, send)
        except (InvalidArgument, httpx.InvalidURL) as error:
            return await _refusal(400, error)(scope, receive, send)
        except ClientDisconnect:
            return None
        request = httpx.Request(scope["method"], url, headers=_passed_on(scope["headers"]), content=body)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._relay, request, scope, receive, send)
            await receive()  # It returns when the answer is complete, or the client has gone.
            tasks.cancel_scope.cancel()

    async def _relay(self, request: httpx.Request, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._transport.handle_async_request(request)
        except httpx.TransportError:
            return await _refusal(503, "Dynamo is not running.")(scope, receive, send)
        async with contextlib.aclosing(response):
            headers = _passed_on(response.headers.raw)
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            async for chunk in response.aiter_raw():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})
