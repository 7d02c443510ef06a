"""The routes."""

import time
from collections.abc import Iterable

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from everkernel._errors import InvalidArgument
from everkernel.server._access import Access
from everkernel.server._capacity import Capacity
from everkernel.server._chat import ChatReply
from everkernel.server._completions import CompletionReply
from everkernel.server._errors import ApiError, unexpected
from everkernel.server._exchange import GenerationEndpoint
from everkernel.server._json import json_response
from everkernel.server._metrics import Metrics
from everkernel.server._reply import Reply
from everkernel.server._responses import ResponseReply
from everkernel.server._service import Service
from everkernel.text import Engine

_REPLIES: dict[str, type[Reply]] = {
    "/v1/chat/completions": ChatReply,
    "/v1/completions": CompletionReply,
    "/v1/responses": ResponseReply,
}


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = f"POST {', '.join(_REPLIES)}; and GET /v1/models, /health, /metrics"
        response = ApiError(error.status_code, "unknown_url", f"{error.detail}. This server has {routes}.").response()
        response.headers.update(error.headers or {})
        return response
    return (error if isinstance(error, ApiError) else unexpected()).response()


def _reports(service: Service) -> list[Route]:
    decoder = service.engine.decoder
    description = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "everkernel"}
    description["max_model_len"] = decoder.max_length()

    async def models(request: Request) -> Response:
        service.access.admit(request)
        return json_response({"object": "list", "data": [description]})

    async def model(request: Request) -> Response:
        service.access.admit(request)
        service.require_model(request.path_params["name"])
        return json_response(description)

    async def metrics(request: Request) -> Response:
        service.access.admit(request)
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"Content-Type": content_type})

    async def health(request: Request) -> Response:
        # Open to all, since the probes of load balancers have no key.
        return (
            json_response({"status": "device_lost"}, 503) if decoder.device_error() else json_response({"status": "ok"})
        )

    paths = {"/v1/models": models, "/v1/models/{name:path}": model, "/metrics": metrics, "/health": health}
    return [Route(path, endpoint) for path, endpoint in paths.items()]


def create_app(
    engine: Engine,
    name: str,
    *,
    keys: Iterable[str] = (),
    allow_unauthenticated: bool = False,
    max_queue: int = 512,
    speculate: int = 0,
) -> Starlette:
    """An ASGI application that serves `engine` as the model `name`. The options are those of `everkernel serve`."""
    if max_queue < 0:
        raise InvalidArgument(f"`max_queue` must be 0 or more, not {max_queue}.")
    capacity = Capacity(engine.decoder.max_running() + max_queue)
    access = Access(keys, allow_unauthenticated)
    service = Service(engine, name, speculate, access, capacity, Metrics(engine.decoder, capacity))
    routes = [
        Route(path, GenerationEndpoint(service, path, reply), methods=["POST"]) for path, reply in _REPLIES.items()
    ]
    handlers = dict.fromkeys([ApiError, HTTPException, Exception], _error_response)
    app = Starlette(routes=[*routes, *_reports(service)], exception_handlers=handlers)
    app.state.engine = engine
    return app
