"""The library's exceptions, and the command's. Each message names the cause and, where there is one, the cure."""

import os


class Error(Exception):
    """The base of every exception of the library."""


class InvalidArgument(Error, ValueError):  # noqa: N818 (The names are those of C++.)
    """The caller asked for something impossible. Nothing ran and nothing changed."""


class CheckpointError(Error):
    """A checkpoint is missing, damaged or of an unsupported kind."""


class CompileError(Error):
    """NVRTC is missing or rejected a task type. The kernel in use stays in use."""


class OutOfMemory(Error, MemoryError):  # noqa: N818
    """The device or the host has too little memory."""


class DeviceError(Error):
    """The GPU cannot be used, or a command failed while it ran."""


class Timeout(DeviceError):  # noqa: N818
    """Nothing made progress until the deadline. The queued commands have failed; the Runtime accepts new ones."""


class UserError(Error):
    """Trouble with a download, a file or a stream, which the user can mend. `status` is the command's for it."""

    status = 1


class HubUnreachableError(UserError):
    status = os.EX_UNAVAILABLE
