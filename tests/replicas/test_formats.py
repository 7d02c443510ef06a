"""Each family's reasoning and tool calls reach the client apart."""

import json

import everkernel
import pytest
from deployment import Deployment
from everkernel.text import Engine
from random_llama import save_cycling_llama
from tokenizers import Tokenizer, decoders, models

CALL = '{"name": "weather", "%s": {"city": "Oslo"}}'
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": CITY}}]
THINKS = {"enable_thinking": True}
THOUGHT = ["<think>", "Hmm", "</think>"]

# What the template mentions, and the tokens of the answer. None may come twice, so Gemma's arguments are JSON.
FORMATS = {
    "qwen": ("<tool_call>", [*THOUGHT, "<tool_call>", f"\n{CALL % 'arguments'}\n", "</tool_call>"]),
    "qwen-xml": (
        "<tool_call><function=",
        [
            *THOUGHT,
            "<tool_call>",
            "\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n",
            "</tool_call>",
        ],
    ),
    "llama": ("ipython", [CALL % "parameters"]),
    "gemma": (
        "<|tool_call>",
        [
            *("<|channel>", "thought\nHmm", "<channel|>"),
            *("<|tool_call>", 'call:weather{"city": "Oslo"}', "<tool_call|>"),
        ],
    ),
}


def save_model(folder, mentioned, answer):
    """After "?" it says `answer`, whose parts are its tokens, and ends."""
    tokens = ["?", *answer, "<end>"]
    save_cycling_llama(folder, "".join(map(chr, range(len(tokens)))))
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.add_tokens([token for token in answer if token.startswith("<")] + ['<|"|>'])
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = f"{{# {mentioned} #}}{{% if tools %}}?{{% endif %}}?"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "<end>"}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": len(tokens) - 1}))
    return folder


@pytest.mark.parametrize("family", FORMATS)
def test_reasoning_and_call_are_told_apart(tmp_path, family):
    with Deployment(tmp_path, save_model(tmp_path / "model", *FORMATS[family]), "--count", 1) as deployment:
        deployment.wait_for("Serving")
        (choice,) = deployment.chat("?", tools=TOOLS, max_tokens=20, chat_template_kwargs=THINKS)["choices"]
    message = choice["message"]
    assert choice["finish_reason"] == "tool_calls", message
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]
    assert calls == [("weather", {"city": "Oslo"})]
    assert message.get("reasoning_content") == (None if family == "llama" else "Hmm")
    assert not message.get("content")


def test_answer_that_moves_in_its_reasoning_or_its_call_goes_on_there(tmp_path):
    folder = save_model(tmp_path / "model", *FORMATS["qwen"])
    with Engine.load(folder, runtime=everkernel.Runtime(device="cpu"), cache_tokens=256) as engine:
        whole = engine.generate("?", tools=TOOLS, max_tokens=20).result()
        prompt = engine.tokenizer.encode_chat([{"role": "user", "content": "?"}], TOOLS)
        for cut in range(len(FORMATS["qwen"][1])):
            plan = engine._plan({"tools": TOOLS, "max_tokens": 20})
            plan.set_prompt(prompt, is_chat=True)
            plan.resume(list(whole.ids[:cut]))
            rest = engine._start(plan).result()
            assert (rest.ids, rest.text, rest.reasoning) == (whole.ids[cut:], "", "Hmm" if cut < 2 else "")
            assert [call.arguments for call in rest.tool_calls] == [{"city": "Oslo"}]


def test_answer_under_a_grammar_does_not_move(model):
    with Engine.load(model, runtime=everkernel.Runtime(device="cpu"), cache_tokens=256) as engine:
        plan = engine._plan({"regex": "Hmm"})
        plan.set_prompt([0], is_chat=True)
        with pytest.raises(everkernel.Error, match="cannot go on"):
            plan.resume([1])
