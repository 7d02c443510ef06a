"""Task types, Graphs and commands from Python, and the arrays that they share."""

import gc
import signal
import subprocess
import sys
import threading
import time
import weakref

import everkernel as ek
import numpy as np
import pytest
import torch

AXPY = """
struct Axpy {
  struct Arguments { float a; float b; everkernel::In<float> x; everkernel::InOut<float> y; };
  static __device__ void run(const Arguments& on, everkernel::Tile tile) {
    const auto [begin, end] = tile.share(on.y.size());
    for (auto i = begin + threadIdx.x; i < end; i += everkernel::kBlockThreads) on.y[i] += SIGN * on.a * on.x[i] + on.b;
  }
};"""
AXPY_FIELDS = {"a": np.float32, "b": np.float32, "x": ek.In(np.float32), "y": ek.InOut(np.float32)}


def make_axpy(sign=1, arguments=AXPY_FIELDS):
    def on_cpu(on, tile):
        part = tile.share(len(on.y))
        on.y[part] += sign * on.a * on.x[part] + on.b

    return ek.TaskType("Axpy", source=AXPY, arguments=arguments, defines={"SIGN": str(sign)}, cpu=on_cpu)


def cpu_task(function, **fields):
    """A type of one tile, for the CPU executor alone."""
    return ek.TaskType(
        "Own", source="struct Own;", arguments=fields, tiles=lambda *_: 1, cpu=lambda on, _: function(on)
    )


def graph_of(task):
    graph = ek.Graph()
    graph.add(task)
    return graph


@pytest.fixture
def cpu():
    return ek.Runtime(device="cpu", sms=2)


def test_graph_orders_its_tasks_and_takes_changes_repeats_and_new_code(runtime):
    axpy = make_axpy()
    x, y = runtime.upload(np.arange(1000, dtype=np.float32)), runtime.allocate(1000, np.float32)
    graph = ek.Graph()
    graph.add(axpy(a=3, b=0, x=x, y=y))
    second = graph.add(axpy(a=2, b=1, x=y, y=x))
    program, empty = runtime.compile([graph, ek.Graph()])
    runtime.submit(empty)
    runtime.submit(program).wait()
    assert np.array_equal(runtime.download(x), 7 * np.arange(1000) + 1)

    runtime.submit(program, changes={second: axpy(a=0, b=1, x=y[:10], y=x[-10:])}, runs=5)
    assert np.array_equal(runtime.download(x)[-11:], 7 * np.arange(989, 1000) + [1, *[6] * 10])

    before = runtime.download(y)
    runtime.replace_type(axpy, make_axpy(sign=-1))
    runtime.submit(axpy(a=1, b=0, x=x, y=y))
    assert np.array_equal(runtime.download(y), before - runtime.download(x))
    assert runtime.statistics().kernel_builds == 2


NESTED = """
struct Nested {
  struct Inner { bool on; everkernel::Out<void> parts[2]; std::int16_t taps[3]; };
  struct Arguments { std::uint8_t first; Inner inner; double last; int* raw; };
  static __device__ void run(const Arguments&, everkernel::Tile) {}
};"""


def test_nested_arguments_are_laid_out_as_on_the_device():
    seen = []
    inner = {"on": bool, "parts": [ek.Out()] * 2, "taps": [np.int16] * 3}
    fields = {"first": np.uint8, "inner": inner, "last": float, "raw": ek.Pointer()}
    nested = ek.TaskType(
        "Nested",
        source=NESTED,
        arguments=fields,
        tiles=lambda on, _: len(on.inner.parts[1]),
        cpu=lambda on, tile: seen.append((tile.index, on.first, on.inner.on, on.inner.taps, on.last, on.raw)),
    )
    runtime = ek.Runtime(device="cpu", sms=1, check_architecture=90)
    runtime.add_type(nested)
    part = runtime.allocate(1, np.int16)
    runtime.submit(nested(first=7, inner={"on": True, "parts": [None, part], "taps": [1, -2, 3]}, last=0.1, raw=part))
    runtime.park()
    assert sorted(seen) == [(tile, 7, True, [1, -2, 3], 0.1, part.address) for tile in range(2)]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({name: AXPY_FIELDS[name] for name in "baxy"}, "its argument b,"),
        (AXPY_FIELDS | {"x": ek.InOut(np.float32)}, "its argument x,"),
        ({name: AXPY_FIELDS[name] for name in "axy"}, "Describe every field"),
    ],
)
def test_arguments_that_differ_from_the_devices_are_refused(fields, cause):
    with pytest.raises(ek.CompileError, match=cause):
        ek.Runtime(device="cpu", check_architecture=90).add_type(make_axpy(arguments=fields))


def test_tensors_are_shared_both_ways_without_a_copy(runtime, torch_device):
    x, y = torch.ones(4, 8, device=torch_device), torch.zeros(6, 8, device=torch_device)
    assert y.sum() == 0  # It also waits for PyTorch's kernels.
    axpy = runtime.add_type(make_axpy())
    runtime.submit(axpy(a=2, b=0, x=x, y=y[1:5])).wait()
    assert y.sum(dim=1).tolist() == [0, 16, 16, 16, 16, 0]

    buffer = runtime.allocate((2, 3), ek.bfloat16)
    tensor = torch.from_dlpack(buffer)
    assert (tensor.data_ptr(), tensor.shape, tensor.dtype) == (buffer.address, (2, 3), torch.bfloat16)
    assert tensor.device.type == torch_device

    flags = runtime.allocate(2, np.int32, memory="host")
    np.from_dlpack(flags)[1] = 5
    assert runtime.download(flags).tolist() == flags.numpy().tolist() == [0, 5]


def test_cupys_arrays_and_streams_work_too(gpu):
    cupy = pytest.importorskip("cupy")
    runtime = ek.Runtime(device=gpu)
    axpy = runtime.add_type(make_axpy())
    y = runtime.allocate(10**6, np.float32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.arange(10**6, dtype=cupy.float32)
        runtime.submit(axpy(a=1, b=0, x=x, y=y), after=stream, runs=16)
        shared = cupy.from_dlpack(y)  # It makes the stream wait for the command.
        assert bool((shared == 16 * x).all())
    assert shared.data.ptr == y.address


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (np.zeros(4), "must hold float32, not float64"),
        (torch.zeros(4, dtype=torch.bfloat16), "must hold float32, not bfloat16"),
        (np.zeros(8, np.float32)[::2], "not contiguous"),
        (torch.zeros(4, 4).T, "not contiguous"),
        (np.frombuffer(bytes(16), np.float32), "read-only"),
        (np.zeros(17, np.uint8)[1:].view(np.float32), "aligned"),
        (torch.zeros(4, requires_grad=True), "cannot be shared"),
        ([0.0], "not list"),
    ],
)
def test_unsuitable_array_is_refused_by_name(y, cause):
    with pytest.raises(ek.InvalidArgument, match=f"`y`.*{cause}"):
        make_axpy()(a=1, b=0, x=None, y=y)


def test_host_array_is_refused_on_a_gpu(gpu):
    runtime = ek.Runtime(device=gpu)
    with pytest.raises(ek.InvalidArgument, match="`y` is in ordinary host memory"):
        runtime.submit(make_axpy()(a=1, b=0, x=None, y=np.zeros(4, np.float32)))


@pytest.mark.parametrize(
    ("mistake", "error", "cause"),
    [
        (lambda _: ek.Runtime(smss=1), TypeError, "no 'smss' in the options, only device, gpu_index"),
        (lambda _: ek.Runtime(device="tpu"), ek.InvalidArgument, "one of 'auto', 'gpu', 'cpu', not 'tpu'"),
        (lambda _: ek.Runtime(sms=2**40), ek.InvalidArgument, "`sms` takes an integer from"),
        (lambda _: ek.Runtime(deadline=float("nan")), ek.InvalidArgument, "number of seconds"),
        (lambda cpu: cpu.allocate(2**50), ek.OutOfMemory, "No device has the memory"),
        (lambda cpu: cpu.allocate((-1, -1)), ek.InvalidArgument, "negative size"),
        (lambda cpu: cpu.copy(np.zeros(1), np.zeros(2)), ek.InvalidArgument, "16 bytes into 8"),
        (lambda cpu: cpu.submit(ek.Graph()), TypeError, "must be a Program or Task"),
        (lambda cpu: cpu.run_before("default"), ek.InvalidArgument, "no CUDA stream"),
        (lambda _: make_axpy()(a=1, x=None, y=None), TypeError, r"takes the arguments \['a', 'b'"),
        (lambda _: cpu_task(print, n=np.uint8)(n=256), ek.InvalidArgument, "`n` is of the type uint8"),
        (lambda _: cpu_task(print, **{"n)": np.uint8}), ek.InvalidArgument, "cannot be the name"),
        (lambda _: cpu_task(print, n=[np.uint8] * 4097), ek.InvalidArgument, "must take 1 to 4096"),
    ],
)
def test_mistake_is_named(cpu, mistake, error, cause):
    with pytest.raises(error, match=cause):
        mistake(cpu)


def test_array_lives_until_its_command_has_completed_and_no_longer(cpu):
    go = threading.Event()
    own = cpu.add_type(cpu_task(lambda _: go.wait(), out=ek.Out()))
    array = np.zeros(4)
    watched = weakref.ref(array)
    ticket = cpu.submit(own(out=torch.from_numpy(array)))
    del array
    gc.collect()
    alive_while_queued, ready = watched() is not None, ticket.ready()
    go.set()
    ticket.wait()
    assert (alive_while_queued, ready, watched()) == (True, False, None)


def test_cpu_version_may_drop_a_buffer_while_the_runtime_closes():
    runtime = ek.Runtime(device="cpu", sms=1, deadline=1)
    garbage, dropped = [runtime.allocate(1)], threading.Event()

    def drop(_):  # As the garbage collector may, in any Python code.
        time.sleep(0.1)
        garbage.clear()
        dropped.set()

    ticket = runtime.submit(runtime.add_type(cpu_task(drop))())._handle
    del runtime
    assert (dropped.is_set(), ticket.ready()) == (True, True)


def test_exception_of_a_cpu_version_fails_only_its_command(cpu):
    own = cpu.add_type(cpu_task(lambda on: 1 / on.n, n=int))
    cpu.submit(own(n=0))
    with pytest.raises(ek.DeviceError, match="ZeroDivisionError"):
        cpu.download(cpu.allocate(1))
    cpu.submit(own(n=1)).wait()


@pytest.mark.parametrize(
    "wait",
    [
        lambda runtime, ticket, task: ticket.wait(),
        lambda runtime, ticket, task: runtime.park(),
        lambda runtime, ticket, task: runtime.copy(np.zeros(1), np.zeros(1)),
        lambda runtime, ticket, task: [runtime.submit(task) for _ in range(100)],
        lambda runtime, ticket, task: runtime.add_type(make_axpy(-1)),
        lambda runtime, ticket, task: runtime.prepare(make_axpy(-1)(a=0, b=0, x=None, y=None)),
        lambda runtime, ticket, task: runtime.compile(graph_of(make_axpy(-1)(a=0, b=0, x=None, y=None))),
    ],
)
def test_waits_release_the_gil_and_answer_ctrl_c(runtime, wait, endless_repeat, interrupt):
    task = runtime.add_type(make_axpy())(a=0, b=0, x=None, y=None)
    with endless_repeat() as ticket:
        interrupt(lambda: wait(runtime, ticket, task))


LEAVING = """
import threading, time, everkernel as ek
runtime = ek.Runtime(device="cpu", sms=2)
def slow(on, tile):
    time.sleep(0.05)
    if on.speak: print("ran")
own = runtime.add_type(ek.TaskType("T", source=";", arguments={"speak": bool}, tiles=lambda *_: 1, cpu=slow))
def busy():
    while True: runtime.statistics()
threading.Thread(target=busy, daemon=True).start()
runtime.submit(own(speak=False))
runtime.submit(own(speak=True))
"""


def test_exit_waits_for_commands_and_survives_a_daemon_thread():
    result = subprocess.run([sys.executable, "-c", LEAVING], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "ran\n", "")


STUCK = """
import os, signal, threading, everkernel as ek
runtime = ek.Runtime(device="cpu", sms=1)
runtime.submit(runtime.compile(ek.Graph()), runs=2**31)
timer = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT])
timer.daemon = True
timer.start()
"""


def test_ctrl_c_ends_the_wait_at_exit(default_ctrl_c):
    assert subprocess.run([sys.executable, "-c", STUCK], timeout=60).returncode == -signal.SIGINT


FORKING = """
import os, everkernel as ek
runtime = ek.Runtime(device="cpu", sms=1)
stop = runtime.allocate(1, "u4", memory="host")
program = runtime.compile(ek.Graph())
ticket = runtime.submit(program, until=stop)
if os.fork() == 0:
    for call in ticket.wait, runtime.park, lambda: runtime.submit(program), lambda: runtime.download(stop):
        try: call()
        except ek.DeviceError as error: print("fork" in str(error))
else:
    print(os.wait()[1])
    stop.numpy()[0] = 1
"""


def test_forked_child_is_refused_and_exits_cleanly():
    result = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == ["True"] * 4 + ["0"], result.stderr


def test_trace_counts_the_tasks():
    runtime = ek.Runtime(device="cpu", sms=2, trace_tasks=16)
    runtime.submit(runtime.add_type(make_axpy())(a=0, b=0, x=None, y=None), runs=3)
    trace = runtime.take_trace()
    assert [(entry.type, entry.tasks) for entry in trace.times()] == [("Axpy", 3)]
    assert "Axpy" in trace.json()
