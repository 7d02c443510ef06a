"""A request option is spelled out for C++, C, Python, the command and the docs. These hold the copies together."""

import re
from pathlib import Path

import everkernel as ek
import pytest
from everkernel import _native
from everkernel._arguments import parse_arguments
from everkernel.text._settings import GenerationConfig

ROOT = Path(__file__).parents[2]
CALLBACKS = {"on_token", "on_finish"}
# Where C, which has no optionals and no containers, takes other or more fields for an option. It has no callbacks.
C_FIELDS = {
    "max_tokens": {"max_tokens", "input_only"},
    "temperature": {"temperature", "has_temperature"},
    "seed": {"seed", "has_seed"},
    "stop_ids": {"stop_ids", "stop_count"},
    "logit_bias": {"bias_ids", "biases", "bias_count"},
    "allowed": {"allowed", "allowed_words"},
    **{name: set() for name in CALLBACKS},
}
# These have no meaning for text, or the command sets them itself.
NOT_IN_THE_COMMAND = CALLBACKS | {
    *("stop_ids", "ignore_eos", "logit_bias", "allowed", "log_probability"),
    *("top_count", "keep_logits", "keep_hidden", "lock_step", "tag"),
    *("score_prompt", "priority", "scope"),
}


def body(file, start):
    text = (ROOT / file).read_text()
    return re.sub(r"//.*|/\*.*?\*/", "", text[text.index(start) : text.index("\n}", text.index(start))])


def fields(file, struct):
    return set(re.findall(r"(\w+)(?:\{\}| = [^;]+)?;", body(file, f"struct {struct} {{")))


@pytest.fixture(scope="module")
def options():
    names = fields("runtime/include/everkernel/request_options.hpp", "RequestOptions")
    assert {"max_tokens", "min_p", "lock_step", "on_finish"} <= names
    return names


def test_python_has_each_option(options):
    assert set(ek.RequestOptions.__annotations__) == options
    with pytest.raises(TypeError, match="only") as refusal:
        _native.validate_request_options({"unknown": 1})
    assert set(re.findall(r"\w+", str(refusal.value).split("only")[1])) == options - CALLBACKS


def test_c_has_each_option_and_passes_it_on(options):
    expected = set().union(*(C_FIELDS.get(name, {name}) for name in options))
    assert fields("runtime/bindings/c/include/everkernel/c/decoding.h", "EverkernelRequestOptions") == expected | {
        "size"
    }
    conversion = body("runtime/bindings/c/decoding.cpp", "RequestOptions request_options(")
    assert set(re.findall(r"from\.(\w+)", conversion)) == expected
    assert set(re.findall(r"\.(\w+)(?: = |\[)", conversion)) == options - CALLBACKS


def test_command_has_a_flag_for_each_option_and_passes_it_on(options, tiny_model):
    for name in sorted(options - NOT_IN_THE_COMMAND):
        arguments = parse_arguments(["generate", f"--{name.replace('_', '-')}", "1", "Hello"])
        settings = GenerationConfig(tiny_model).choose(vars(arguments))
        assert (settings.options | {"max_tokens": settings.max_tokens})[name] == 1


def test_docs_describe_each_option(options):
    table = (ROOT / "docs/decoding.md").read_text().split("| `RequestOptions` |")[1].split("\n\n")[0]
    assert {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])} == options
