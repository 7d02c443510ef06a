"""Python imports this at its start. It lets a test stop an answer in its middle: see Deployment.held_stream."""

import asyncio
import contextlib
import os
import sys
from pathlib import Path

if "worker" in sys.orig_argv:
    from everkernel._replicas import environment
    from everkernel.text import Stream

    environment.REPLICA_DRAIN_SECONDS = int(os.environ.get("TEST_DRAIN_SECONDS", environment.REPLICA_DRAIN_SECONDS))
    asked = Path(os.environ["TEST_HOLD"])
    taken = asked.with_suffix(f".{os.getpid()}")
    next_delta = Stream.__anext__

    async def next_delta_unless_held(stream):
        # The answer before may be read once more after its client has all of it.
        if not stream._log:
            with contextlib.suppress(FileNotFoundError):
                asked.rename(taken)
                # The first delta could otherwise be the whole answer.
                reader = stream._choices[0]._reader
                read = reader.read
                reader.read = lambda tokens, finish: read(tokens, finish) if stream._log else read(tokens[:5], None)
        while stream._log and taken.exists():
            await asyncio.sleep(0.01)
        return await next_delta(stream)

    Stream.__anext__ = next_delta_unless_held
