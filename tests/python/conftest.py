"""A model small enough that the command starts at once, a way to run the command, and Ctrl-C."""

import contextlib
import json
import os
import shutil
import signal
import string
import subprocess
import sys
import threading

import pytest

TEMPLATE = (
    "{% for m in messages %}{% if 'refuse' in m.content %}{{ raise_exception('Not that.') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


@pytest.fixture(scope="session")
def saved_tiny_model(tmp_path_factory):
    from random_llama import save_random_llama
    from tokenizers import Tokenizer, decoders, models

    alphabet = string.ascii_letters + string.digits + " []:.?"
    folder = save_random_llama(
        tmp_path_factory.mktemp("tiny"),
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=2,
        num_hidden_layers=2,
        vocab_size=len(alphabet),
        max_position_embeddings=16384,
        bos_token_id=None,
        eos_token_id=None,
        shard_size="100KB",
    )
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


@pytest.fixture
def tiny_model(saved_tiny_model, tmp_path):
    """A copy to change. Its weights are random and sharded, each token is one letter, and no token ends an answer."""
    return shutil.copytree(saved_tiny_model, tmp_path / "tiny model")


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    """`engines["qwen"]` is a text Engine with that family's markers, on a random model."""
    from chat_models import Engines

    with contextlib.closing(Engines(tmp_path_factory)) as made:
        yield made


class Command:
    def __init__(self):
        self.environment = dict(os.environ)

    def start(self, *words):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, "-m", "everkernel", *map(str, words)]
        return subprocess.Popen(command, env=self.environment, encoding="utf-8", **pipes)

    def run(self, *words, typed="", status=0):
        """Returns standard output and standard error."""
        with self.start(*words) as process:
            try:
                output, errors = process.communicate(typed, timeout=300)
            finally:
                process.kill()
        assert "Traceback" not in errors
        assert process.returncode == status, errors
        return output, errors

    def refusal(self, *words, status=1):
        """Returns the message of a run that must fail before it writes any text."""
        output, errors = self.run(*words, status=status)
        assert output == ""
        return errors


@pytest.fixture
def default_ctrl_c():
    # A shell starts background jobs with Ctrl-C ignored, and the command would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def interrupt(default_ctrl_c):
    """Calls a function that waits, and sees that Ctrl-C ends it."""

    def call(wait):
        # The timer's thread needs the GIL to send the signal.
        timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
        try:
            timer.start()
            wait()
        except KeyboardInterrupt:
            return
        finally:
            timer.cancel()
        pytest.fail("It did not wait.")

    return call


@pytest.fixture
def endless_repeat(runtime):
    """Keeps a command repeating for the length of a `with` block, and gives its Ticket."""
    import everkernel

    @contextlib.contextmanager
    def repeat():
        stop = runtime.allocate(1, "u4", memory="host")
        ticket = runtime.submit(runtime.compile(everkernel.Graph()), until=stop)
        rescue = threading.Timer(30, stop.numpy().fill, [1])
        rescue.start()
        try:
            yield ticket
            assert not stop.numpy().any(), "Only the end of the repeat ended the wait."
        finally:
            rescue.cancel()
            stop.numpy().fill(1)
        ticket.wait()

    return repeat


@pytest.fixture
def command(default_ctrl_c):
    return Command()


@pytest.fixture
def runtime(device):
    import everkernel

    return everkernel.Runtime(device=device, sms=2 if device == "cpu" else 0)


@pytest.fixture
def torch_device(device):
    return "cpu" if device == "cpu" else "cuda"
