"""These tests run Dynamo, so they refuse to start where there is a network. run.sh makes a place without one."""

import json
import string
import subprocess

import pytest
from deployment import Deployment, unroutable_attempts
from random_llama import save_random_llama
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
LETTERS = string.ascii_letters + string.digits + ' []{}":,.?'


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    addresses = json.loads(subprocess.check_output(["ip", "-json", "address", "show", "up"]))
    assert [each["ifname"] for each in addresses if each] == ["lo"], "There is a network. Use tests/replicas/run.sh."


@pytest.fixture(autouse=True)
def nothing_reaches_out():
    before = unroutable_attempts()
    yield
    assert unroutable_attempts() == before


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its weights are random, and each token but the end is one letter."""
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}
    vocabulary = {"vocab_size": len(LETTERS) + 1, "bos_token_id": None, "eos_token_id": len(LETTERS)}
    folder = tmp_path_factory.mktemp("tiny model")
    save_random_llama(folder, max_position_embeddings=1 << 19, **shape, **vocabulary)
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(LETTERS.replace(" ", "Ġ"))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<end>"}))
    return folder


@pytest.fixture(scope="module")
def deployment(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    with Deployment(folder, model, "--cache-tokens", 1 << 19, TEST_DRAIN_SECONDS="0") as running:
        running.wait_for("Serving")
        yield running
