"""Who may use the server, and whose prefixes a request may share."""

import hashlib
import ipaddress
import re
from collections.abc import Iterable

from starlette.requests import Request

from everkernel._errors import InvalidArgument
from everkernel.server._errors import ApiError

_KEY = re.compile(r"[!-~]+")
_PORT = re.compile(r":\d+$")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _digest(key: str) -> str:
    # Looking a digest up takes no time that depends on how much of the key was right.
    return hashlib.sha256(key.encode()).hexdigest()


def checked_keys(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str):
        raise InvalidArgument("`keys` takes a list of keys, not one string.")
    keys = list(keys)
    if not all(_KEY.fullmatch(key) for key in keys):
        raise InvalidArgument("An API key must be one or more ASCII characters, with no space. One is empty or is not.")
    return keys


class Access:
    def __init__(self, keys: Iterable[str], allow_unauthenticated: bool) -> None:
        self._digests = {_digest(key) for key in checked_keys(keys)}
        self._from_anywhere = allow_unauthenticated

    def admit(self, request: Request) -> str:
        """The request's scope of prefixes. Raises if it may not use the server."""
        if not self._digests:
            self._refuse_strangers(request)
            return ""
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (digest := _digest(key.strip())) not in self._digests:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, "invalid_api_key", message)
        return digest

    def _refuse_strangers(self, request: Request) -> None:
        # A browser puts Origin on every POST, and no page can leave it out.
        if "origin" in request.headers:
            raise ApiError(403, "forbidden", "A server without a key takes no requests from web pages. See --api-key.")
        # A page can point its own name at 127.0.0.1, but that name then stands in Host.
        names = [_PORT.sub("", request.headers.get("host", "localhost"))]
        names += [request.client.host] if request.client else []
        if not self._from_anywhere and not all(map(is_loopback, names)):
            message = (
                "A server without a key answers only to localhost and to loopback addresses. "
                "Start it with --api-key or --allow-unauthenticated."
            )
            raise ApiError(403, "forbidden", message)
