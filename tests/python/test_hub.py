"""Downloads, against a stand-in for the Hugging Face Hub on the loopback interface."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    """Has the models `owner/open` and `owner/gated`. Like the real one, it lists the files of both."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        files = self.server.files
        if "/owner/open/" not in path + "/" and "/owner/gated/" not in path + "/":
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": etag(data)} for name, data in files.items()
            ]
            self.reply(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": "owner/open", "sha": COMMIT, "siblings": siblings}).encode())
        elif "/gated/" in path:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            name = path.partition(f"/{COMMIT}/")[2]
            self.server.asked_for.add(name)
            self.reply(200, files[name], {"ETag": etag(files[name]), "X-Repo-Commit": COMMIT})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(command, tiny_model, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in tiny_model.iterdir()}
        server.asked_for = set()
        # The user's token, cache and proxies stay out of it.
        inherited = command.environment.items()
        command.environment = {
            **{name: value for name, value in inherited if not name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))},
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_only_needed_files_are_downloaded_and_then_serve_offline(command, hub):
    needed = set(hub.files)
    hub.files |= {"pytorch_model.bin": b"1", "consolidated.safetensors": b"2", "onnx/config.json": b"3"}
    words = ["generate", "--model", "owner/open", "--max-tokens", 5, "Hi"]
    output, errors = command.run(*words)
    assert hub.asked_for == needed
    assert "Fetching" in errors

    hub.shutdown()
    hub.server_close()
    assert command.run(*words)[0] == output


def test_weights_under_a_quantisers_name_are_found_and_then_serve_offline(command, hub, tiny_model):
    hub.files["gptq.safetensors.index.json"] = hub.files.pop("model.safetensors.index.json")
    words = ["generate", "--model", "owner/open", "--max-tokens", 5, "Hi"]
    output, _ = command.run(*words)
    assert hub.asked_for == set(hub.files)
    hub.shutdown()
    hub.server_close()
    assert command.run(*words)[0] == output


@pytest.mark.parametrize(
    ("kept", "weights", "advice"),
    [
        (["config.json", "tokenizer.json"], "pytorch_model.bin", "only in PyTorch's pickle files"),
        (["config.json"], "model-q4.gguf", "is in GGUF"),
        (["config.json", "tokenizer.json"], "model.onnx", "one complete set of safetensors"),
    ],
)
def test_weights_in_another_format_are_explained_and_left_on_the_hub(command, hub, kept, weights, advice):
    hub.files = {name: hub.files[name] for name in kept} | {weights: b"1"}
    assert advice in command.refusal("generate", "--model", "owner/open", "Hi")
    assert weights not in hub.asked_for


def test_weights_that_never_arrived_count_as_a_missing_network(command, hub):
    command.refusal("generate", "--model", "owner/open", "--min-p", 2, "Hi")
    hub.shutdown()
    hub.server_close()
    assert "out of reach" in command.refusal("generate", "--model", "owner/open", "Hi", status=os.EX_UNAVAILABLE)


def test_bad_option_is_refused_before_the_weights_are_downloaded(command, hub):
    assert "min_p" in command.refusal("generate", "--model", "owner/open", "--min-p", 2, "Hi")
    assert not [name for name in hub.asked_for if name.endswith(".safetensors")]


@pytest.mark.usefixtures("hub")
def test_gated_model_is_explained(command):
    message = command.refusal("generate", "--model", "owner/gated", "Hi")
    assert "owner/gated is gated. Accept its terms at https://huggingface.co/owner/gated" in message


@pytest.mark.usefixtures("hub")
def test_unknown_model_is_explained(command):
    assert "has no model of that name" in command.refusal("generate", "--model", "owner/typo", "Hi")


def test_missing_network_is_explained_and_has_its_own_status(command, hub):
    hub.shutdown()
    hub.server_close()
    assert "out of reach" in command.refusal("generate", "--model", "owner/open", "Hi", status=os.EX_UNAVAILABLE)
