"""The entry of `everkernel serve`, which must not need the extra `server` in order to ask for it."""

from argparse import Namespace

from everkernel._errors import UserError


def serve(arguments: Namespace) -> int:
    try:
        from everkernel.server import _command
    except ImportError as error:
        raise UserError(
            f"The server needs more packages ({error}). In everkernel's source, run: pip install '.[server]'"
        ) from error
    return _command.serve(arguments)
