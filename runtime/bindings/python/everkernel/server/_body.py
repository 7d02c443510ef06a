"""From a request's bytes to its checked fields."""

from typing import Annotated, Any, TypeVar

import anyio
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from everkernel.server._errors import ApiError

MAX_BODY_BYTES = 4 << 20
BODY_SECONDS = 60

# A larger body is checked on another thread, so that streams go on meanwhile.
_SMALL_BODY_BYTES = 32 << 10
# No object has as many fields. Each unknown one would cost an error of its own.
_MAX_FIELDS = 100

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]


class Fields(BaseModel):
    """A JSON object. An unknown field is refused, since it might change the answer. Null means not given."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        if len(given) > _MAX_FIELDS:
            raise ValueError(f"Input should have at most {_MAX_FIELDS} fields")
        return {name: value for name, value in given.items() if value is not None}


def string_as(field: str, **others: str) -> BeforeValidator:
    """Lets a string stand for an object with that string in `field`."""
    return BeforeValidator(lambda value: {**others, field: value} if isinstance(value, str) else value)


STRING_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)

_Body = TypeVar("_Body", bound=Fields)


def _path(given: object, error: ErrorDetails) -> str:
    """Pydantic's path also names the branches of unions, and steps into the objects that strings stand for."""
    path = ""
    for depth, step in enumerate(error["loc"], 1):
        if isinstance(given, list) and isinstance(step, int):
            path, given = f"{path}[{step}]", given[step]
        elif isinstance(given, dict) and (step in given or (error["type"] == "missing" and depth == len(error["loc"]))):
            path, given = f"{path}.{step}", given.get(step)
    return path.removeprefix(".")[:200]


def _refusal(given: object, error: ErrorDetails) -> ApiError:
    path = _path(given, error)
    if error["type"] == "missing":
        return ApiError(400, "missing_required_parameter", f"`{path}` is required.", path)
    if error["type"] == "extra_forbidden":
        return ApiError(400, "unsupported_parameter", f"`{path}` is not supported by this server.", path)
    if error["type"] == "literal_error":
        message = f"This server supports only {error['ctx']['expected']} for `{path}`."
        return ApiError(400, "unsupported_value", message, path)
    problem = error["msg"].removeprefix("Value error, ")
    return ApiError(400, "invalid_value", f"{f'`{path}`' if path else 'The body'} is invalid. {problem}.", path or None)


def _parse(kind: type[_Body], body: bytes) -> _Body:
    try:
        given = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON in UTF-8: {error}.") from error
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise _refusal(given, error.errors(include_input=False)[0]) from error


def _require_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, "request_too_large", f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")


async def read_bytes(request: Request) -> bytes:
    _require_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    with anyio.move_on_after(BODY_SECONDS) as deadline:
        async for chunk in request.stream():
            _require_size(len(body) + len(chunk))
            body += chunk
    if deadline.cancelled_caught:
        raise ApiError(408, "request_timeout", f"The body did not arrive within {BODY_SECONDS} seconds.")
    return bytes(body)


async def read_body(request: Request, kind: type[_Body]) -> _Body:
    # A browser sends this type to another site only with that site's consent.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "unsupported_media_type", "Send the body with `Content-Type: application/json`.")
    body = await read_bytes(request)
    if len(body) <= _SMALL_BODY_BYTES:
        return _parse(kind, body)
    return await run_in_threadpool(_parse, kind, body)
