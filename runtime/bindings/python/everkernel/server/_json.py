"""JSON on the way out: as a whole response, or as one event of a stream."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from pydantic_core import to_json
from sse_starlette import ServerSentEvent
from starlette.responses import Response

Json: TypeAlias = dict[str, Any]

END_OF_STREAM = ServerSentEvent("[DONE]", sep="\n").encode()


def _encode(value: Json) -> bytes:
    # ASCII, since many clients split a stream at Unicode's line separators too.
    return to_json(value, ensure_ascii=True, inf_nan_mode="null")


def json_response(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(value), status, headers, media_type="application/json")


def json_event(value: Json, name: str | None = None) -> bytes:
    return ServerSentEvent(_encode(value).decode(), event=name, sep="\n").encode()
