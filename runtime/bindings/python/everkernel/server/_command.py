"""`everkernel serve`."""

import logging
import os
import socket
from argparse import Namespace

from everkernel._errors import UserError
from everkernel._setup import TextSetup
from everkernel.server._access import checked_keys, is_loopback
from everkernel.server._app import create_app
from everkernel.server._process import listen, run

_KEYS_VARIABLE = "EVERKERNEL_API_KEYS"


def _keys(arguments: Namespace) -> list[str]:
    # Taken out, so that no child process has them.
    listed = os.environ.pop(_KEYS_VARIABLE, None)
    # An empty variable is an empty key, which is refused: it must not open the server.
    keys = checked_keys([*arguments.api_key, *([] if listed is None else map(str.strip, listed.split(",")))])
    if keys and arguments.allow_unauthenticated:
        raise UserError("--allow-unauthenticated contradicts the API keys. Give one or the other.")
    return keys


def _listen(arguments: Namespace, has_keys: bool) -> socket.socket:
    if not (is_loopback(arguments.host) or has_keys or arguments.allow_unauthenticated):
        raise UserError(
            f"Other machines could reach --host {arguments.host!r}, and the server has no key. "
            "Give it one with --api-key, or pass --allow-unauthenticated to let everyone there use it."
        )
    try:
        return listen(arguments.host.strip("[]"), arguments.port)
    except OSError as error:
        raise UserError(f"Cannot listen: {error.strerror}. Choose another --host or --port.") from error


def serve(arguments: Namespace) -> int:
    keys = _keys(arguments)
    logger = logging.getLogger("everkernel.server")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    with _listen(arguments, bool(keys)) as listener:
        setup = TextSetup(arguments)
        with setup.load(
            cache_tokens=arguments.cache_tokens, cache_share=arguments.cache_share, max_running=arguments.max_running
        ) as engine:
            app = create_app(
                engine,
                arguments.name or arguments.model,
                keys=keys,
                allow_unauthenticated=arguments.allow_unauthenticated,
                max_queue=arguments.max_queue,
                speculate=arguments.speculate or 0,
            )
            run(app, listener)
        setup.write_trace()
    return 0
