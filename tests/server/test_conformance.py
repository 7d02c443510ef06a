"""llm-comply, which checks responses and events against the OpenAPI files of OpenAI and of Open Responses."""

import json
import subprocess
import sys

import pytest
from running_server import MODEL, PATIENCE, serve
from scripted_model import TEMPLATE, save_scripted_model

KEY = "conformance"


@pytest.fixture(scope="module")
def greeter(tmp_path_factory):
    """The suite sets no limit and wants every answer to end, so this model greets, or ends a call's arguments soon."""
    folder = save_scripted_model(tmp_path_factory.mktemp("conformance"), letters='"}')
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("'hello' in last", "true"))
    with serve(folder, "--api-key", KEY) as running:
        yield running


@pytest.mark.parametrize(("form", "prefix", "passed"), [("openai-chat", "chat-", 7), ("open-responses", "", 11)])
def test_all_cases_pass_but_that_of_an_image(greeter, form, prefix, passed):
    words = ["--base-url", f"{greeter.url}/v1", "--api-key", KEY, "--model", MODEL, "--format", form, "--json"]
    command = [sys.executable, "-m", "llm_comply.cli", *words]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=PATIENCE).stdout)["results"]
    others = {result["id"]: result for result in results if result["status"] != "passed"}
    # The suite runs its case for summaries only on models with certain names.
    expected = {f"{prefix}image-input": "failed", f"{prefix}reasoning-summary": "skipped"}
    assert {name: result["status"] for name, result in others.items()} == expected, json.dumps(others)
    assert others[f"{prefix}image-input"]["errors"][0].startswith("HTTP 400")
    assert len(results) - len(others) == passed
    # That case also passes where the route is missing, as it is here.
    assert {result["id"] for result in results if "warnings" in result} <= {"compact-response"}
