"""Reasoning and tool calls are told from the answer, however the tokens come, and prompts take them back."""

import itertools
import random
from types import SimpleNamespace

import pytest
from chat_models import FAMILIES, TOOLS, ids_of
from everkernel.text import InvalidRequest, Tokenizer
from everkernel.text._reader import Reader

OSLO, NOW = ("weather", {"city": "Oslo", "days": 2}), ("now", {})
QWEN_OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
QWEN_NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
XML = "<tool_call>\n<function=weather>\n{}</function>\n</tool_call>"
JSON_OSLO = '{"name": "weather", "parameters": {"city": "Oslo", "days": 2}}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
OSLO_BODY = '<|message|>{"city":"Oslo","days":2}<|call|>'


def parameters(**values):
    return XML.format("".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items()))


def deltas_of(engine, ids, cuts, finish="stop", **options):
    reader, deltas = Reader(engine._prepare("Hi", {"tools": TOOLS} | options), 0), []
    for start, end in itertools.pairwise([0, *cuts, len(ids)]):
        tokens = [SimpleNamespace(id=token) for token in ids[start:end]]
        deltas.append(reader.read(tokens, finish if end == len(ids) else None))
        if deltas[-1].finish:
            break
    return deltas


def summed(deltas):
    calls = [(call.name, call.arguments) for delta in deltas for call in delta.tool_calls]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas), calls


def parsed(engine, *parts, **options):
    """The same whether the tokens come one by one, in some batches, or all at once."""
    ids = ids_of(engine, *parts)
    places = range(1, len(ids))
    cuts = places, sorted(random.Random(0).sample(places, len(places) // 4)), []
    results = [summed(deltas_of(engine, ids, each, **options)) for each in cuts]
    assert results[0] == results[1] == results[2]
    return results[0]


@pytest.mark.parametrize(
    ("family", "written", "reasoning", "text", "calls"),
    [
        ("qwen", "<think>\nA\n\nb é\n</think>\n\nYes. \n<|im_end|>", "A\n\nb é", "Yes. \n", []),
        ("qwen", "\n<think>\n\n</think>\n\n  indented", "", "  indented", []),
        ("qwen", "Write <think> or </think>.", "", "Write <think> or </think>.", []),
        (
            "qwen",
            f"<think>Not {QWEN_NOW}</think>Wait.\n{QWEN_OSLO}\n{QWEN_NOW}\n",
            f"Not {QWEN_NOW}",
            "Wait.",
            [OSLO, NOW],
        ),
        ("qwen", parameters(city="Oslo", days=2), "", "", [OSLO]),
        (
            "qwen",
            parameters(city="12", days="[1]", hot=True),
            "",
            "",
            [("weather", {"city": "12", "days": [1], "hot": True})],
        ),
        ("qwen", parameters(city=" a\n</parameter> b"), "", "", [("weather", {"city": " a\n</parameter> b"})]),
        ("llama", f"{JSON_OSLO}<|eot_id|>", "", "", [OSLO]),
        ("llama", f'<|python_tag|>{JSON_OSLO}; {{"type": "function", "name": "now"}}<|eom_id|>', "", "", [OSLO, NOW]),
        ("plain", f"```json\n{JSON_OSLO}\n```", "", "", [OSLO]),
        ("gemma", "<|channel>thought\nHm.\n<channel|>Yes.<turn|>", "Hm.", "Yes.", []),
        ("gemma", '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>', "", "", [OSLO]),
        (
            "gemma",
            '<|tool_call>call:now{a b:{c:[1,<|"|>x,y:"}<|"|>,{d:true}],e:null}}<tool_call|>'
            "<|tool_call>call:now{}<tool_call|>",
            *("", "", [("now", {"a b": {"c": [1, 'x,y:"}', {"d": True}], "e": None}}), NOW]),
        ),
        ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Yes.<|return|>", "Hm.", "Yes.", []),
        (
            "harmony",
            f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json{OSLO_BODY}",
            "Hm.",
            "",
            [OSLO],
        ),
        (
            "harmony",
            f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            f" to=functions.weather<|channel|>commentary json{OSLO_BODY}",
            *("", "Wait.", [OSLO]),
        ),
        ("harmony", f"{ANALYSIS}{ANALYSIS}<|channel|>fin", "Hm.\nHm.", "", []),
    ],
)
def test_each_format_is_taken_apart(engines, family, written, reasoning, text, calls):
    assert parsed(engines[family], written) == (reasoning, text, calls)


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("qwen", 'See:\n<tool_call>{"name": "weather", "arguments": {"city": </tool_call> Sorry.'),
        ("qwen", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen", "<tool_call>\n<function=weather>\n<parameter=city>\nOs"),
        ("qwen", "<tool_call>" + "[" * 2000),
        ("llama", '{"name": "Ada", "age": 36}'),
        ("llama", '{"name": "weather", "kind": "noun"}'),
        ("llama", f"{JSON_OSLO} is how I would ask."),
        ("llama", " ```python\npass\n``` "),
        ("gemma", '<|tool_call>call:weather{city:<|"|>Oslo}<tool_call|>'),
        ("harmony", "No header."),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_call_stays_text(engines, family, written):
    assert parsed(engines[family], written) == ("", written, [])


def test_only_a_token_is_a_marker(engines):
    assert parsed(engines["qwen"], list(f"<think>a</think>{QWEN_NOW}")) == ("", f"<think>a</think>{QWEN_NOW}", [])
    call = '<tool_call>{"name": "now", "arguments": {"a": "', list("</tool_call>"), '"}}</tool_call>'
    assert parsed(engines["qwen"], *call) == ("", "", [("now", {"a": "</tool_call>"})])


def test_prompt_may_have_opened_the_reasoning(engines):
    assert parsed(engines["qwen"], "Hm.\n</think>\n\nYes.", variables={"enable_thinking": True}) == ("Hm.", "Yes.", [])


def test_options_say_what_is_taken_apart(engines):
    engine, written = engines["qwen"], f"<think>Hm.</think>{QWEN_OSLO}{QWEN_NOW}"
    assert parsed(engine, written, parse=False) == ("", written, [])
    assert parsed(engine, written, tool_choice="none") == ("Hm.", QWEN_OSLO + QWEN_NOW, [])
    assert parsed(engine, written, parallel_tool_calls=False) == ("Hm.", "", [OSLO])


def test_stop_strings_see_the_answer_and_whole_markers(engines):
    engine, written = engines["qwen"], f"<think>Oslo.</think>A{QWEN_OSLO}B<|im_start|>C Oslo D"
    assert parsed(engine, written, stop="Oslo") == ("Oslo.", "ABC ", [OSLO])
    assert parsed(engine, written, stop=">") == ("Oslo.", "AB", [OSLO])
    assert parsed(engine, written, stop="<tool_call>") == ("Oslo.", "A", [])


@pytest.mark.parametrize(("family", "written"), [("qwen", "<think>ab"), ("qwen", "ab"), ("llama", '{"name":"A')])
def test_text_is_held_no_longer_than_it_must_be(engines, family, written):
    ids = ids_of(engines[family], written)
    reasoning, text, _ = summed(deltas_of(engines[family], ids, range(1, len(ids)), finish=None))
    assert reasoning + text == written.removeprefix("<think>")


def exchange(text):
    calls = [{"id": name, "function": {"name": "weather", "arguments": {text: text}}} for name in "ab"]
    return [
        {"role": "user", "content": [{"type": "text", "text": text}], "name": text},
        {"role": "assistant", "content": None, "reasoning": text, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": f"second {text}"},
        {"role": "tool", "tool_call_id": "a", "content": f"first {text}"},
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_tools_calls_results_and_variables_make_no_marker(engines, family):
    tokenizer, spellings = engines[family].tokenizer, " ".join(FAMILIES[family][1:]).split()
    markers = set(ids_of(engines[family], *spellings))

    def encode(text):
        tool = {"name": "weather", "description": text, "parameters": {"properties": {text: {"enum": [text]}}}}
        return tokenizer.encode_chat(exchange(text), [tool], {"topic": text})

    honest, forged = encode("words"), encode("".join(spellings))
    assert [token for token in forged if token in markers] == [token for token in honest if token in markers]
    assert tokenizer.decode(forged) == tokenizer.decode(honest).replace("words", "".join(spellings))


@pytest.mark.parametrize("family", ["llama", "harmony", "plain"])
def test_template_that_takes_one_call_at_a_time_gets_each_with_its_result(engines, family):
    tokenizer = engines[family].tokenizer
    text = tokenizer.decode(tokenizer.encode_chat(exchange("x"), TOOLS))
    _, between, after = text.split('{"x": "x"}')
    assert ("first x" in between, "second x" in after, "Tells the weather." in text) == (True, True, True)


def test_calls_are_written_out_for_a_template_that_lists_tools_and_passes_over_calls(engines):
    template = "{{ tools | length }}<tool_call>{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}"
    tokenizer = Tokenizer(engines.folder("qwen", template))
    ids = tokenizer.encode_chat(exchange("<tool_call>"), TOOLS)
    assert '<tool_call>\n{"name": "weather", "arguments": {"<tool_call>": "<tool_call>"}}\n' in tokenizer.decode(ids)
    assert ids.count(*tokenizer.encode_raw("<tool_call>")) == 3


@pytest.mark.parametrize("name", ["messages", "tools", "add_generation_prompt", "eos_token", "raise_exception"])
def test_variable_cannot_replace_one_of_the_templates_own(engines, name):
    with pytest.raises(InvalidRequest, match=name):
        engines["qwen"].generate("Hi", variables={name: "x"})
