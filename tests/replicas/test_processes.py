"""How `everkernel replicas` starts, where it listens, and how it ends."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from deployment import LONG, Deployment, joined, sockets, text_of, wait_until


def assert_nothing_is_left(deployment):
    wait_until(lambda: not deployment.processes())
    assert not list(deployment.temporary.iterdir())
    assert "Traceback" not in deployment.log


def test_it_listens_only_on_loopback_whatever_the_environment_says(model, tmp_path):
    hosts = dict.fromkeys(["DYN_HTTP_HOST", "DYN_TCP_RPC_HOST", "DYN_SYSTEM_HOST"], "0.0.0.0")
    # This one makes the router publish events.
    others = {"DYN_ROUTER_REPLICA_SYNC": "1", "DYN_SYSTEM_PORT": "0", "DYN_ENABLE_RL": "1"}
    with Deployment(tmp_path, model, "--count", 3, **hosts, **others) as deployment:
        deployment.wait_for("Serving")
        deployment.chat("Hello", max_tokens=5)
        found = sockets()
        assert {address for address, _ in found} == {"127.0.0.1"}
        assert len(deployment.workers()) == 3
        assert {process for _, process in found} > set(deployment.workers().values())
        assert "Not passed on to Dynamo: DYN_ENABLE_RL, DYN_HTTP_HOST," in deployment.log


def test_sigterm_lets_the_answer_end(model, tmp_path):
    with Deployment(tmp_path, model) as deployment:
        deployment.wait_for("Serving")
        undisturbed = deployment.chat("Hello", **LONG)
        with deployment.held_stream("Hello", **LONG) as (events, _):
            deployment.process.terminate()
            wait_until(lambda: deployment.client.get("/v1/models").status_code == 503)
            deployment.release()
            assert joined(events) == (text_of(undisturbed), ["length"])
        assert deployment.status() == 0
        assert_nothing_is_left(deployment)


@pytest.mark.parametrize("moment", ["Loading", "Serving"])
def test_ctrl_c_leaves_nothing(model, tmp_path, moment):
    with Deployment(tmp_path, model) as deployment:
        deployment.wait_for(moment)
        deployment.process.send_signal(signal.SIGINT)
        assert deployment.status() == 130
        assert_nothing_is_left(deployment)


def test_no_process_outlives_the_killed_command(model, tmp_path):
    with Deployment(tmp_path, model) as deployment:
        deployment.wait_for("Serving")
        assert set(deployment.processes()) > {deployment.process.pid, *deployment.workers().values()}
        deployment.process.kill()
        wait_until(lambda: not deployment.processes())
        # A process loses its environment, by which it is found, before its sockets.
        wait_until(lambda: sockets() == [])


TAKES_THE_PORT = """
import socket, sys
from dynamo.frontend import main
from everkernel._command import main as command

def take():
    with socket.socket() as other:
        other.bind(("127.0.0.1", int(dict(word.partition("=")[::2] for word in sys.argv)["--http-port"])))

main.main = take
sys.exit(command())
"""


def test_port_that_is_meant_for_dynamo_is_never_free(model):
    command = [sys.executable, "-c", TAKES_THE_PORT, "frontend", "--model", model, "--port", "7997"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert "Address already in use" in result.stderr


def test_port_in_use_ends_all(model, tmp_path):
    with socket.create_server(("127.0.0.1", 7999)), Deployment(tmp_path, model, port=7999) as deployment:
        assert deployment.status() == 1
        assert "everkernel: Port 7999 cannot be used: Address already in use" in deployment.log
        assert_nothing_is_left(deployment)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--address", "127.0.0.2"], "give both --etcd and --address"),
        (["--address", "0.0.0.0"], "must be one IP address"),
        (["--no-frontend"], "nothing could reach the replicas"),
    ],
)
def test_options_that_cannot_work_start_nothing(model, tmp_path, words, cause):
    with Deployment(tmp_path, model, *words) as deployment:
        assert deployment.status() != 0
        assert cause in deployment.log
        assert "Loading" not in deployment.log


def test_replica_that_cannot_start_ends_all(model, tmp_path):
    damaged = shutil.copytree(model, tmp_path / "damaged")
    os.truncate(damaged / "model.safetensors", 10_000)
    with Deployment(tmp_path, damaged) as deployment:
        assert deployment.status() == 1
        assert "model.safetensors" in deployment.log
        assert "ended with status 1 before it could serve" in deployment.log
        assert_nothing_is_left(deployment)


def test_replica_ends_its_answer_at_sigterm_and_the_command_ends_with_the_last_replica(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    with Deployment(tmp_path, copy) as deployment:
        deployment.wait_for("Serving")
        (copy / "model.safetensors").unlink()
        undisturbed = deployment.chat("Hello", **LONG)
        with deployment.held_stream("Hello", **LONG) as (events, first):
            (second,) = set(deployment.workers().values()) - {first}
            os.kill(first, signal.SIGTERM)
            wait_until(lambda: len(deployment.client.get("/health").json()["instances"]) == 1)
            deployment.release()
            assert joined(events) == (text_of(undisturbed), ["length"])
        assert deployment.migrations() == 0
        deployment.wait_for("It stays out")
        assert deployment.chat("Hello", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        os.kill(second, signal.SIGKILL)
        assert deployment.status() == 1
        assert "No replica is left" in deployment.log
        assert_nothing_is_left(deployment)


@pytest.fixture
def etcd(tmp_path):
    url, peers = "http://127.0.0.1:2379", "http://127.0.0.1:2380"
    clients = [f"--listen-client-urls={url}", f"--advertise-client-urls={url}", f"--listen-peer-urls={peers}"]
    with subprocess.Popen(["etcd", f"--data-dir={tmp_path / 'etcd'}", *clients], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: [process for _, process in sockets()].count(server.pid) == 2)
            yield url
        finally:
            server.kill()


def test_answer_goes_on_at_another_machine(model, tmp_path, etcd):
    """Each machine is an address of loopback. The far one has the model where the frontend cannot see it."""
    (private := tmp_path / "private").mkdir()
    mounting = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" "$1" && shift && exec "$@"', model, private]
    joining = ["--etcd", etcd, "--count", 1, "--address"]
    with Deployment(tmp_path, private, *joining, "127.0.0.3", "--no-frontend", launcher=mounting) as far:
        far.wait_for("is ready")
        with Deployment(tmp_path, model, *joining, "127.0.0.2") as near:
            near.wait_for("Serving")
            for deployment, address in (near, "127.0.0.2"), (far, "127.0.0.3"):
                assert {at for at, process in sockets() if process in deployment.workers().values()} == {address}
            assert {address for address, _ in sockets()} == {"127.0.0.1", "127.0.0.2", "127.0.0.3"}

            undisturbed = near.chat("Hello", **LONG)
            with near.held_stream("Hello", **LONG) as (events, process):
                os.kill(process, signal.SIGKILL)
                assert joined(events) == (text_of(undisturbed), ["length"])
            assert near.migrations() == 1


def test_worker_alone_listens_only_on_loopback(model, tmp_path):
    command = [sys.executable, "-m", "everkernel", "worker", "--model", model, "--device", "cpu"]
    settings = {"DYN_DISCOVERY_BACKEND": "file", "DYN_SYSTEM_PORT": "0", "TMPDIR": tmp_path}
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE) as worker:
        try:
            assert int(worker.stdout.readline()) > 0
            assert set(sockets()) == {("127.0.0.1", worker.pid)}
        finally:
            worker.kill()


DRIVER = """
#include <cstdlib>
extern "C" int cuInit() { return 0; }
extern "C" int cuDeviceGetCount(int* count) { *count = std::atoi(std::getenv("GPUS")); return 0; }
"""


def test_each_gpu_gets_a_replica(tmp_path):
    compiler = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)

    def placed(gpus, arguments, **visible):
        script = "from everkernel._replicas.placement import place_replicas\n"
        script += f"print(*(each.get('CUDA_VISIBLE_DEVICES', 'none') for each in place_replicas({arguments})))"
        inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        environment = inherited | visible | {"LD_LIBRARY_PATH": tmp_path, "GPUS": str(gpus)}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()

    assert placed(4, "'auto', None, has_peers=False") == "0 1 2 3"
    assert placed(2, "'gpu', 3, has_peers=False", CUDA_VISIBLE_DEVICES="5,GPU-ab") == "5 GPU-ab 5"
    assert placed(1, "'auto', None, has_peers=False") == "0 0"
    assert placed(1, "'auto', None, has_peers=True") == "0"
    assert placed(4, "'cpu', None, has_peers=False") == "none none"


STUCK = """
import asyncio, sys, threading, types
import everkernel as ek
from everkernel._replicas import engine
from everkernel.text import Engine, Tokenizer

def load(*_, **options):
    arguments = {"logits": ek.InOut("f4")}
    (may_end := threading.Event()).set()
    hang = ek.TaskType("Hang", source=";", arguments=arguments, tiles=lambda *_: 1, cpu=lambda *_: may_end.wait())
    model = ek.Model.load(ek.Runtime(device="cpu", sms=1, deadline=1), sys.argv[1])
    decoder = ek.Decoder(model, before_sampling=lambda graph, to: graph.add(hang(logits=to.logits)), **options)
    may_end.clear()
    return Engine(decoder, Tokenizer(sys.argv[1]))

async def ask():
    replica, _ = await engine.Replica.from_args(["--model", sys.argv[1], "--device", "cpu", "--cache-tokens", "64"])
    await anext(replica.generate({"token_ids": [1]}, types.SimpleNamespace(id=str, is_stopped=bool)))

engine.TextSetup.load = load
asyncio.run(ask())
"""


def test_worker_whose_device_is_stuck_ends(model):
    """An error would end its answers, which the death of its process moves to other replicas."""
    environment = os.environ | {"DYN_REQUEST_PLANE": "tcp"}
    command = [sys.executable, "-c", STUCK, model]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("everkernel: ")
    assert "Hang" in result.stderr


ABANDONED = """
import asyncio, sys
from dynamo._core import Context
from everkernel._replicas import engine

async def leave(while_it_is_prepared):
    replica, _ = await engine.Replica.from_args(["--model", sys.argv[1], "--device", "cpu", "--cache-tokens", "64"])
    answer = replica.generate({"token_ids": [1]}, context := Context())
    first = asyncio.ensure_future(anext(answer))
    await (asyncio.sleep(0) if while_it_is_prepared else first)
    context.stop_generating()
    await replica.abort(context)
    await first
    await replica.cleanup()
    print("closed")

engine.REPLICA_DRAIN_SECONDS = 0
asyncio.run(leave(False))
asyncio.run(leave(True))
"""


def test_worker_that_ends_does_not_wait_for_an_answer_whose_client_has_left(model):
    """Dynamo drops such an answer's generator without closing it."""
    environment = os.environ | {"DYN_REQUEST_PLANE": "tcp"}
    output = subprocess.check_output([sys.executable, "-c", ABANDONED, model], env=environment, text=True, timeout=120)
    assert output.split() == ["closed"] * 2
