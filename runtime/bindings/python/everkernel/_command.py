"""The command's entry. It imports next to nothing before Ctrl-C is taken care of."""

import signal
from collections.abc import Sequence

from everkernel._errors import Error, UserError
from everkernel._interrupts import INTERRUPTED, exit_at_ctrl_c
from everkernel._streams import prepare_streams, tell, write


def _run(words: Sequence[str] | None) -> int:
    from everkernel._arguments import parse_arguments
    from everkernel._bench import bench
    from everkernel._jit import compile_ahead, doctor
    from everkernel._replicas import frontend, replicas, worker
    from everkernel._serve import serve
    from everkernel._session import chat, generate

    commands = {"generate": generate, "chat": chat, "bench": bench, "compile": compile_ahead, "doctor": doctor}
    commands |= {"serve": serve, "replicas": replicas, "worker": worker, "frontend": frontend}
    try:
        arguments = parse_arguments(words)
        return commands[arguments.command](arguments)
    finally:
        write("")  # What is still buffered may fail too.


def main(words: Sequence[str] | None = None) -> int:
    exit_at_ctrl_c()
    try:
        prepare_streams()
        return _run(words)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return INTERRUPTED
    except (Error, OSError, MemoryError) as error:
        tell(f"everkernel: {str(error) or 'There is not enough memory.'}")
        return error.status if isinstance(error, UserError) else 1
