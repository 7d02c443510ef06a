"""The Decoder's own thread, seen from Python: blocking readers, asyncio, the GIL, Ctrl-C, exit and fork."""

import asyncio
import ctypes
import gc
import os
import select
import struct
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import everkernel as ek
import pytest
from everkernel import _native


@pytest.fixture
def model(device, saved_tiny_model):
    return ek.Model.load(ek.Runtime(device=device, sms=1 if device == "cpu" else 0), saved_tiny_model)


@pytest.fixture
def decoder(model):
    decoder = ek.Decoder(model, max_running=8, cache_tokens=1024)
    decoder.start_thread()
    return decoder


def only(token, count):
    return {"max_tokens": count, "logit_bias": {token: 1e4}}


def ids(tokens):
    return [token.id for token in tokens]


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))


def test_the_thread_steps_while_python_keeps_the_gil(model):
    decoder = ek.Decoder(model, max_running=1, cache_tokens=1024)
    first, second = (decoder.generate([1], **only(7, 30)) for _ in range(2))
    watcher = _native.Watcher()
    watcher.add(second.turn()._handle, 1)
    decoder.start_thread()
    # Unlike CDLL, PyDLL keeps the GIL during a call. This is a `struct pollfd`.
    wanted = struct.pack("ihh", watcher.descriptor(), select.POLLIN, 0)
    assert ctypes.PyDLL(None).poll(ctypes.create_string_buffer(wanted), 1, 60_000) == 1
    assert ids(iter(first.poll, None)) == [7] * 30


def test_reading_what_has_come_keeps_the_gil(decoder):
    request = decoder.generate([1, 2, 3], **only(7, 20))
    while decoder.step():
        pass
    decoder.stop_thread()
    interval, others, go = sys.getswitchinterval(), [], threading.Lock()
    go.acquire()
    other = threading.Thread(target=lambda: others.append(go.acquire()))
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.release()
        ctypes.PyDLL(None).usleep(100_000)
        assert ids(request) == [7] * 20
        assert (request.finish(), request.length(), request.statistics().prompt_tokens) == ("length", 23, 3)
        del request
        assert not others
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_blocking_readers_each_get_their_own_tokens(decoder):
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda token: ids(decoder.generate([token], **only(token, 4))), range(12)))
    assert answers == [[token] * 4 for token in range(12)]


def test_one_event_loop_serves_many_requests_through_one_descriptor(model):
    decoder = ek.Decoder(model, cache_tokens=1024)

    async def read(token):
        return [each.id async for each in decoder.generate([token], **only(token, 2))]

    async def serve():
        await read(0)
        before = open_files()
        readers = [asyncio.create_task(read(index % 60)) for index in range(200)]
        await asyncio.sleep(0)
        assert open_files() <= before
        return await asyncio.gather(*readers)

    assert run(serve()) == [[index % 60] * 2 for index in range(200)]
    assert decoder.has_thread()
    statistics = decoder.statistics()
    assert (statistics.turns, statistics.tokens, statistics.waiting, statistics.running) == (201, 402, 0, 0)
    assert statistics.free_pages == statistics.pages


def test_event_loops_leave_no_descriptor(decoder):
    def count_after_a_loop():
        run(decoder.generate(range(40), max_tokens=1, scope=os.urandom(4).hex()).turn().wait_ready_async())
        gc.collect()
        return open_files()

    assert count_after_a_loop() >= max(count_after_a_loop() for _ in range(3))


@pytest.mark.parametrize("mode", ["tokens", "logits"])
def test_a_coroutine_is_woken_for_each_question(decoder, mode):
    async def steer():
        request = decoder.generate([1], max_tokens=4, lock_step=mode)
        turn, tokens = request.turn(), []
        while True:
            await turn.wait_ready_async()
            finished, asks = turn.finish(), request.waiting()
            tokens += ids(iter(turn.poll, None))
            if finished:
                return tokens
            if asks:
                request.resume(allowed=[1 << len(tokens), 0, 0])

    assert run(steer()) == [0, 1, 2, 3]


def test_a_wait_may_be_cancelled_and_ends_when_another_thread_cancels_the_request(runtime, tiny_model, endless_repeat):
    decoder = ek.Decoder(ek.Model.load(runtime, tiny_model), cache_tokens=256)

    async def wait():
        with endless_repeat():
            kept, dropped = (decoder.generate([1], **only(5, 3)) for _ in range(2))
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(kept.turn().wait_ready_async(), 0.05)
            threading.Timer(0.05, dropped.cancel).start()
            assert [token async for token in dropped] == []
        return [token.id async for token in kept]

    assert run(wait()) == [5] * 3


def test_ctrl_c_ends_a_wait_for_the_thread(runtime, tiny_model, endless_repeat, interrupt):
    decoder = ek.Decoder(ek.Model.load(runtime, tiny_model), cache_tokens=256)
    decoder.start_thread()
    with endless_repeat():
        request = decoder.generate([1], **only(5, 3))
        interrupt(request.next)
        decoder.stop_thread()
    assert ids(request) == [5] * 3


def test_a_slow_callback_delays_no_step(decoder):
    may_return, told = threading.Event(), []

    def on_token(_, token):
        assert may_return.wait(60)
        told.append(token.id)

    slow = decoder.generate([1], **only(4, 3), on_token=on_token)
    assert ids(decoder.generate([2], **only(6, 8))) == [6] * 8
    assert (slow.finish(), told) == ("length", [])
    may_return.set()
    assert not slow.wait()
    assert told == [4] * 3


def test_a_callbacks_exception_reaches_the_coroutine(decoder):
    async def read():
        request = decoder.generate([1], max_tokens=2, on_token=lambda *_: 1 // 0, on_finish=lambda *_: None)
        return [token async for token in request]

    with pytest.raises(ZeroDivisionError):
        run(read())


def test_system_exit_from_a_callback_stops_nothing(decoder):
    # Once the turn has finished, only the exception's traceback holds the request.
    decoder.stop_thread()
    decoder.generate([1], max_tokens=1, on_finish=lambda *_: sys.exit())
    decoder.start_thread()
    while decoder.step():
        pass
    assert decoder.statistics().free_pages == decoder.statistics().pages
    assert ids(decoder.generate([1], **only(7, 2))) == [7, 7]


def test_the_thread_does_not_keep_its_decoder(model):
    decoder = ek.Decoder(model, cache_tokens=1024)
    decoder.start_thread()
    decoder.generate([1]).next()
    gone = weakref.ref(decoder)
    del decoder
    assert gone() is None


LEAVES_IT_RUNNING = """
import os, sys, threading, everkernel as ek
runtime = ek.Runtime(device=sys.argv[2], sms=2, on_compile=lambda _: None)
decoder = ek.Decoder(ek.Model.load(runtime, sys.argv[1]), cache_tokens=8192)
decoder.start_thread()
told = threading.Event()
decoder.generate([1], on_token=lambda *_: told.set())
request = decoder.generate([2])
threading.Thread(target=lambda: decoder.generate([3], lock_step="tokens").wait(), daemon=True).start()
told.wait()
if (child := os.fork()) == 0:
    try:
        request.next()
    except ek.DeviceError:
        sys.exit(5)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), request.next() is not None)
"""


def test_exit_and_fork_while_it_runs(saved_tiny_model, device):
    command = [sys.executable, "-W", "ignore", "-c", LEAVES_IT_RUNNING, saved_tiny_model, device]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, "5 True\n", "")


def test_a_device_that_is_stuck_in_a_task_is_told_until_it_is_free(saved_tiny_model):
    may_end = threading.Event()
    may_end.set()
    hang = ek.TaskType(
        "Hang",
        source=";",
        arguments={"logits": ek.InOut("f4")},
        tiles=lambda *_: 1,
        cpu=lambda *_: may_end.wait(60),
    )
    model = ek.Model.load(ek.Runtime(device="cpu", sms=1, deadline=1), saved_tiny_model)
    decoder = ek.Decoder(model, cache_tokens=64, before_sampling=lambda graph, to: graph.add(hang(logits=to.logits)))
    decoder.start_thread()
    assert len(ids(decoder.generate([1], max_tokens=2))) == 2
    assert decoder.device_error() == ""

    may_end.clear()
    for _ in range(2):
        with pytest.raises(ek.Timeout):
            decoder.generate([1], max_tokens=1).next()
    assert "Hang" in decoder.device_error()
    may_end.set()
    assert len(ids(decoder.generate([1], max_tokens=2))) == 2
    assert decoder.device_error() == ""


def test_scopes_keep_prefixes_apart_and_statistics_tell_it(decoder):
    def cached(scope):
        request = decoder.generate(range(40), max_tokens=1, scope=scope, priority=3)
        request.wait()
        statistics = request.statistics()
        assert statistics.prompt_tokens == 40
        assert 0 <= statistics.queue_seconds <= statistics.first_token_seconds
        return statistics.cached_tokens

    assert [cached(scope) for scope in ("a", "b", "", "a", "a\0", "")] == [0, 0, 0, 32, 0, 32]
    with pytest.raises(ek.InvalidArgument, match="scope"):
        decoder.generate([1], scope="a").fork(scope="b")
