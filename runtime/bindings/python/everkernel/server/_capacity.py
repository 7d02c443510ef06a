"""The limits on the answers that the server has taken on, and on the size of those of one request."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from everkernel.server._errors import ApiError, invalid
from everkernel.text import InvalidRequest
from everkernel.text._plan import Plan

# Enough for one answer that fills a context of 256 Ki tokens, with 20 alternatives for each.
MAX_REPLY_TOKENS = 1 << 23


def require_bounded_reply(plans: Sequence[Plan], *, echo: bool = False) -> None:
    """Every token and alternative of a request stays in memory until its end."""
    tokens = 0
    for plan in plans:
        options = plan.options(0)
        length = (options["max_tokens"] or 0) + (len(plan.ids) if echo else 0)
        tokens += plan.count * length * (1 + (options.get("top_count") or 0))
    if tokens > MAX_REPLY_TOKENS:
        raise InvalidRequest(
            f"The reply could hold {tokens} tokens, with the echoed ones and the alternatives, and the limit is "
            f"{MAX_REPLY_TOKENS}. Set a lower token limit, or ask for fewer answers or log-probabilities.",
            "max_tokens",
        )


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
