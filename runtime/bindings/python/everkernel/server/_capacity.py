"""The limit on the answers that the server has taken on."""

import contextlib
from collections.abc import Callable, Iterator

from everkernel.server._errors import ApiError, invalid


class Capacity:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0

    @contextlib.contextmanager
    def reserve(self) -> Iterator[Callable[[int], None]]:
        """Holds one place for a request, and gives a function that makes it so many once its answers are counted."""
        held = 0

        def resize(answers: int) -> None:
            nonlocal held
            if answers > self.limit:
                raise invalid("n", f"and the prompts ask for {answers} answers, and this server holds {self.limit}.")
            if self.taken - held + answers > self.limit:
                message = f"The server is full: it holds {self.limit} answers, running or in line. Try again shortly."
                raise ApiError(429, "rate_limit_exceeded", message)
            self.taken += answers - held
            held = answers

        try:
            resize(1)
            yield resize
        finally:
            self.taken -= held
