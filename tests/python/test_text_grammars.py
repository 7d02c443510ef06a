"""Answers held to a schema, a regular expression or a grammar. The models are random, so only the mask can do that."""

import asyncio
import json
import re
import threading

import jsonschema
import pytest
from chat_models import FAMILIES, TOOLS, WEATHER, ids_of
from everkernel.text import Engine, InvalidRequest, Raw
from everkernel.text._sources import GuidedSource
from tokenizers import Tokenizer, decoders, models, normalizers

SCHEMAS = [
    WEATHER["parameters"],
    {"type": "array", "items": {"enum": ["</think>", "<|im_end|>", "é\n", None]}, "minItems": 1, "maxItems": 2},
    {"type": "string", "pattern": "^[a-f]{2}-[0-9]$"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 2.5},
    {"$defs": {"list": {"type": "array", "items": {"$ref": "#/$defs/list"}, "maxItems": 1}}, "$ref": "#/$defs/list"},
    {"type": "object"},
    {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 7},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
]


def answers(engine, prompt="Hi", **options):
    stream = engine.generate(prompt, **{"n": 6, "seed": 1, "temperature": 1.0, "max_tokens": 160} | options)
    stream.result()
    return stream.answers


def short_reasoning(engine):
    """Makes it likely that a random model ends its reasoning."""
    ends = ids_of(engine, *{"</think>", "<channel|>", "<|end|>"} & set(engine.tokenizer._format.ids))
    return dict.fromkeys(ends, 4.0)


@pytest.mark.parametrize(
    ("family", "schema"), [*(("qwen", each) for each in SCHEMAS), *((name, SCHEMAS[0]) for name in FAMILIES)]
)
def test_answer_validates_or_says_that_it_was_cut(engines, family, schema):
    engine = engines[family]
    bias = short_reasoning(engine) | dict.fromkeys(ids_of(engine, '"', "}", "]"), 3.0)
    results = answers(engine, schema=schema, logit_bias=bias)
    for answer in results:
        if answer.finish == "stop":
            jsonschema.validate(json.loads(answer.text), schema)
        else:
            assert (answer.finish, answer.cut_by, answer.usage.tokens) == ("length", "max_tokens", 160)
    assert any(answer.finish == "stop" for answer in results)


@pytest.mark.parametrize(("thinking", "reasons"), [(None, {False, True}), (True, {True}), (False, {False})])
def test_reasoning_is_free_and_the_answer_after_it_is_held(engines, thinking, reasons):
    engine, pattern = engines["qwen"], r"\n? [a/é]{3}\ufffd"
    options = {"variables": {"enable_thinking": thinking}, "logit_bias": short_reasoning(engine), "n": 12}
    results = answers(engine, regex=pattern, **options)
    assert all(re.fullmatch(pattern, answer.text) and answer.finish == "stop" for answer in results)
    assert {answer.usage.reasoning_tokens > 0 for answer in results} == reasons


@pytest.mark.parametrize("family", ["qwen", "harmony"])
def test_model_that_wants_to_end_cannot_do_so_while_it_reasons(engines, family):
    engine = engines[family]
    bias = short_reasoning(engine) | dict.fromkeys(ids_of(engine, FAMILIES[family][1].split()[0]), 60.0)
    results = answers(engine, regex="[0-9]+", logit_bias=bias, variables={"enable_thinking": True})
    assert any(answer.usage.reasoning_tokens > 0 for answer in results)
    assert all(answer.finish == "stop" and re.fullmatch("[0-9]", answer.text) for answer in results)


@pytest.mark.parametrize("family", ["qwen", "harmony"])
def test_text_that_is_not_taken_apart_is_held_from_its_first_token(engines, family):
    results = answers(engines[family], regex="[ab]{3}", parse=False, variables={"enable_thinking": True})
    assert all(re.fullmatch("[ab]{3}", answer.text) for answer in results)


def test_grammar_holds_a_continued_prompt_and_needs_no_end_token(engines):
    folder = engines.folder("plain")
    (folder / "tokenizer_config.json").unlink()
    with Engine.load(folder, runtime=engines["plain"].decoder.model.runtime) as engine:
        results = answers(engine, Raw("x ="), grammar='start: pair\npair: "(" pair ")" | /[0-9]/')
    assert len({answer.text for answer in results}) > 1
    assert all(
        re.fullmatch(r"\(*\d\)*", each.text) and each.text.count("(") == each.text.count(")") for each in results
    )


def test_first_space_of_a_sentencepiece_answer_is_kept(engines):
    folder, pieces = engines.folder("plain"), ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    with Engine.load(folder, runtime=engines["plain"].decoder.model.runtime) as engine:
        answer = engine.generate("Hi", regex=" a語", log_probability=True).result()
    assert answer.text == " a語"
    assert b"".join(score.bytes for score in answer.scores) == " a語".encode()


def test_answer_that_is_whole_at_the_limit_is_not_called_cut(engines):
    whole, cut = (engines["plain"].generate("Hi", regex="[ab]{4}", max_tokens=limit).result() for limit in (4, 3))
    assert [(len(each.text), each.finish, each.cut_by) for each in (whole, cut)] == [
        (4, "stop", None),
        (3, "length", "max_tokens"),
    ]


def check_calls(answer):
    for call in answer.tool_calls:
        jsonschema.validate(call.arguments, WEATHER["parameters"] if call.name == "weather" else {"const": {}})
    return [call.name for call in answer.tool_calls]


@pytest.mark.parametrize("family", FAMILIES)
def test_forced_call_is_held_to_its_tools_schema(engines, family):
    engine = engines[family]
    options = {"tools": TOOLS, "logit_bias": short_reasoning(engine), "max_tokens": 400, "stop": ["w", "<"]}
    named = answers(engine, tool_choice={"name": "weather"}, **options, n=2)
    assert [(check_calls(each), each.text, each.finish) for each in named] == [(["weather"], "", "tool_calls")] * 2
    required = answers(engine, tool_choice="required", parallel_tool_calls=False, **options, n=4)
    assert {tuple(check_calls(each)) for each in required} <= {("weather",), ("now",)}


@pytest.mark.parametrize("family", FAMILIES)
def test_strict_tool_is_held_if_it_is_called_and_a_schema_holds_the_rest(engines, family):
    engine, tools = engines[family], [WEATHER | {"strict": True}]
    opening = {"qwen": ["<tool_call>"], "gemma": ["<|tool_call>"], "harmony": ["c"]}.get(family, ["{", '{"'])
    for sign in 1, -1:
        bias = short_reasoning(engine) | dict.fromkeys(ids_of(engine, *opening), sign * 30.0)
        options = {"tools": tools, "logit_bias": bias, "parallel_tool_calls": False, "n": 1, "max_tokens": 400}
        [answer] = answers(engine, schema={"type": "boolean"}, **options)
        assert (check_calls(answer), answer.text in ("true", "false")) == (
            (["weather"], False) if sign > 0 else ([], True)
        )
        [answer] = answers(engine, **options)
        assert check_calls(answer) == ["weather"] * (sign > 0)


def chain(length):
    links = {f"d{at}": {"allOf": [{"$ref": f"#/$defs/d{at + 1}"}]} for at in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def nested(depth):
    return {"type": "null"} if depth == 0 else {"items": nested(depth - 1)}


@pytest.mark.parametrize(
    ("options", "field", "cause"),
    [
        ({"schema": {"type": "text"}}, "schema", "Invalid type: text"),
        ({"schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "schema", "uniqueItems"),
        ({"schema": {"type": "object", "minProperties": 2}}, "schema", "minProperties"),
        ({"schema": {"items": {"enum": [[2**53 + 1]]}}}, "schema", "integer beyond"),
        ({"schema": {"type": "integer", "minimum": 1e19}}, "schema", "only numbers beyond"),
        ({"schema": {"$ref": "other.json"}}, "schema", "other.json"),
        ({"schema": {"$ref": "#"}}, "schema", "no text"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "schema", "Unsatisfiable"),
        ({"schema": "{}"}, "schema", "as a mapping"),
        ({"schema": {"enum": ["x" * 100] * 3000}}, "schema", "limit of 256 KiB"),
        ({"schema": nested(100)}, "schema", "limit of 64 levels"),
        ({"schema": chain(4000)}, "schema", "too deep"),
        (
            {"schema": {"allOf": [{"anyOf": [{"required": [f"{a}{b}"]} for b in "ab"]} for a in range(40)]}},
            "schema",
            "simpler|too (big|large)",
        ),
        ({"regex": "(a"}, "regex", "unclosed group"),
        ({"regex": "a(?=b)"}, "regex", "look-around"),
        ({"grammar": "start: other"}, "grammar", "other"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "grammar", "nest"),
        ({"schema": {}, "regex": "a"}, "regex", "not to both"),
        ({"schema": {}, "stop": "}"}, "stop", "could cut"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos", "grammar decides"),
        ({"schema": {}, "tools": [{"name": "f", "strict": True, "parameters": {"not": {}}}]}, "tools", "not"),
    ],
)
def test_bad_constraint_is_refused_with_its_cause_before_anything_runs(engines, options, field, cause):
    engine = engines["plain"]
    turns = engine.decoder.statistics().turns
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        engine.generate("Hi", **options)
    assert (refusal.value.field, engine.decoder.statistics().turns) == (field, turns)


def test_tokenizer_that_llguidance_cannot_read_is_named(tiny_model):
    with Engine.load(tiny_model) as engine, pytest.raises(InvalidRequest, match=r"this tokenizer: .*decoder"):
        engine.generate("Hi", regex="a")


def test_slow_mask_stalls_no_other_stream(engines, monkeypatch):
    engine, go_on, mask = engines["plain"], threading.Event(), GuidedSource._mask
    monkeypatch.setattr(GuidedSource, "_mask", lambda self: go_on.wait(60) and mask(self))

    async def main():
        slow = asyncio.create_task((await engine.generate_async("Hi", regex="ab")).result_async())
        other = await (await engine.generate_async("Hi", max_tokens=20, ignore_eos=True)).result_async()
        assert (len(other.ids), slow.done()) == (20, False)
        go_on.set()
        assert (await slow).text == "ab"

    asyncio.run(main())
