"""A client that adds little time of its own."""

import http.client
import json
import time
from collections.abc import Iterator
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from .host import NAME

_PATIENCE_SECONDS = 120


class Client:
    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_SECONDS)

    def ask(self, text: str, **fields: Any) -> float:
        """Sends a chat of one message, and returns the time at which it began to."""
        body = json.dumps({"model": NAME, "messages": [{"role": "user", "content": text}], **fields}).encode()
        start = time.perf_counter()
        self._connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        return start

    def whole(self) -> Any:
        return json.load(self._receive())

    def chunks(self) -> Iterator[tuple[float, Any]]:
        """Each with the time of its arrival."""
        response = self._receive()
        for line in response:
            if line == b"data: [DONE]\n":
                response.read()
                return
            if line.startswith(b"data: "):
                yield time.perf_counter(), json.loads(line.removeprefix(b"data: "))
        raise RuntimeError("The stream broke off.")

    def metrics(self) -> dict[str, float]:
        """Summed over their labels."""
        self._connection.request("GET", "/metrics")
        values: dict[str, float] = {}
        for family in text_string_to_metric_families(self._receive().read().decode()):
            for sample in family.samples:
                values[sample.name] = values.get(sample.name, 0) + sample.value
        return values

    def disconnect(self) -> None:
        """The next request connects again."""
        self._connection.close()

    def _receive(self) -> http.client.HTTPResponse:
        response = self._connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"Status {response.status}: {response.read().decode()}")
        return response
