"""Wakes the coroutines that wait for turns. An event loop has one file descriptor for all of them."""

import asyncio
import itertools
import weakref

from everkernel import _native


class _LoopWatcher:
    """It refers to its loop only through the futures that are awaited, and so goes when the loop does."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._handle = _native.Watcher()
        self._keys = itertools.count()
        self._futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._handle.descriptor(), self._wake)

    async def until_changed(self, turn: _native.Turn) -> None:
        key = next(self._keys)
        self._futures[key] = asyncio.get_running_loop().create_future()
        try:
            self._handle.add(turn, key)
            await self._futures[key]
        finally:
            del self._futures[key]

    def _wake(self) -> None:
        for key in iter(self._handle.take, None):
            if (future := self._futures.get(key)) is not None and not future.done():
                future.set_result(None)


_watchers: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopWatcher]" = weakref.WeakKeyDictionary()


async def until_ready(turn: _native.Turn) -> None:
    loop = asyncio.get_running_loop()
    if (watcher := _watchers.get(loop)) is None:
        watcher = _watchers[loop] = _LoopWatcher(loop)
    while not turn.ready():
        await watcher.until_changed(turn)
