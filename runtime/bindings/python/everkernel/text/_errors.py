"""What the text layer raises for bad input."""

from everkernel._errors import InvalidArgument


class InvalidRequest(InvalidArgument):
    """`field` is "prompt", "messages" or the name of an option, if one of them alone is to blame."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class PromptTooLong(InvalidRequest):
    """The prompt leaves no room for an answer, or passes a limit on its bytes."""
