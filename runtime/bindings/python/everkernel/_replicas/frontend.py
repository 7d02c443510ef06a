"""`everkernel frontend`: Dynamo's frontend, with everkernel's template and tokenizer for chats.

Dynamo's own would turn the spelling of a special token in a message into that token.
"""

import asyncio
import functools
import socket
import sys
import threading
from argparse import Namespace
from typing import Any

import uvicorn
from dynamo._core import EntrypointArgs, ModelDeploymentCard, PythonAsyncEngine
from dynamo.frontend import main

from everkernel._checkpoint import Checkpoint
from everkernel._errors import UserError
from everkernel._replicas.chats import Chats
from everkernel._replicas.environment import DRAIN_SECONDS, LOOPBACK
from everkernel._replicas.gate import Gate
from everkernel.server._process import configure, listen
from everkernel.text import Tokenizer

# The router predicts what each cache holds from the prompts that it has sent there.
_ROUTING = ("--router-mode=kv", "--no-router-kv-events", "--migration-limit=3")


def run_frontend(arguments: Namespace) -> int:
    name, tokenizer = arguments.name or arguments.model, Tokenizer(Checkpoint(arguments.model).tokenizer_folder)

    async def chat_engine(_: object, card: ModelDeploymentCard, router: Any) -> PythonAsyncEngine:
        if card.name() != name:
            raise UserError(f"This frontend has the tokenizer of {name}, but a replica serves {card.name()}.")
        return PythonAsyncEngine(Chats(tokenizer, router).answer, asyncio.get_running_loop())

    # Dynamo's library takes any such factory, but its command can name only vLLM's and SGLang's.
    vars(main)["EntrypointArgs"] = functools.partial(EntrypointArgs, chat_engine_factory=chat_engine)
    try:
        public = listen(LOOPBACK, arguments.port)
    except OSError as error:
        raise UserError(f"Port {arguments.port} cannot be used: {error.strerror}. Give another --port.") from error
    # It stays bound, or the system could give the port to another. Dynamo can share it, since it does not listen.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind((LOOPBACK, 0))
    port = reserved.getsockname()[1]
    sys.argv[1:] = [f"--http-host={LOOPBACK}", f"--http-port={port}", *_ROUTING]

    gate = Gate(f"http://{LOOPBACK}:{port}")
    server = uvicorn.Server(configure(gate, log_level="error", date_header=False))
    # On a thread, it leaves the signals to Dynamo, which lets the running answers end.
    thread = threading.Thread(target=server.run, args=([public],), daemon=True)
    thread.start()
    with reserved:
        main.main()
    server.should_exit = True
    thread.join(DRAIN_SECONDS)  # A slow client may not have all of its answer yet.
    return 0
