"""Errors in OpenAI's form."""

from collections.abc import Mapping

from starlette.responses import Response

from everkernel._errors import Error, InvalidArgument, OutOfMemory
from everkernel.server._json import Json, json_response
from everkernel.text import InvalidRequest, PromptTooLong

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """What the client is told. `param` is the path of the field at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def json(self) -> Json:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}

    def response(self) -> Response:
        return json_response({"error": self.json()}, self.status, _HEADERS.get(self.status))


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"`{param}` {problem}", param)


def unexpected() -> ApiError:
    return ApiError(500, "server_error", "The server ran into an error of its own, which is in its log.")


def device_lost(cause: str) -> ApiError:
    return ApiError(503, "device_lost", f"The device is lost, and the server is about to exit. {cause}")


def from_library(error: Error, fields: Mapping[str, str]) -> ApiError:
    """`fields` has the request's name for each option that the Engine calls otherwise."""
    if isinstance(error, InvalidArgument):
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else "invalid_value"
        field = error.field if isinstance(error, InvalidRequest) else None
        return ApiError(400, code, str(error), field and fields.get(field, field))
    return ApiError(503 if isinstance(error, OutOfMemory) else 500, "server_error", str(error))
