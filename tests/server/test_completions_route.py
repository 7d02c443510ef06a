"""OpenAI's client against POST /v1/completions and GET /v1/models."""

import openai
import pytest
from everkernel.text import Raw
from running_server import MODEL
from scripted_model import CONTEXT, GREETING

# The client calls this route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(params=["whole", "streamed"])
def complete(request, server):
    """Returns the choices as dictionaries, and the usage."""
    # The client's types lack the nulls that OpenAI sends: before the finish, and for a prompt's first token.
    client = server.client().copy(_extra_kwargs={"_strict_response_validation": False})

    def ask(prompt, **fields):
        if request.param == "whole":
            chunks = [client.completions.create(model=MODEL, prompt=prompt, **fields)]
        else:
            fields |= {"stream": True, "stream_options": {"include_usage": True}}
            chunks = list(client.completions.create(model=MODEL, prompt=prompt, **fields))
        choices = {}
        for part in (part for chunk in chunks for part in chunk.choices):
            choice = choices.setdefault(part.index, {"text": "", "finish": None})
            assert choice["finish"] is None
            choice |= {"text": choice["text"] + part.text, "finish": part.finish_reason}
            for name, values in part.logprobs or ():
                choice.setdefault(name, []).extend(values)
        return [choices[index] for index in range(len(choices))], chunks[-1].usage

    with client:
        yield ask


def test_a_completion_has_16_tokens_by_default(complete, engine):
    choices, usage = complete("abc")
    assert choices == [{"text": engine.generate(Raw("abc"), max_tokens=16).result().text, "finish": "length"}]
    assert (usage.prompt_tokens, usage.completion_tokens) == (3, 16)


def test_a_prompt_may_spell_special_tokens_and_be_echoed(complete):
    assert complete("<|greet|>")[0] == [{"text": GREETING, "finish": "stop"}]
    assert complete("<|greet|>", echo=True)[0][0]["text"] == "<|greet|>" + GREETING
    assert complete("<|greet|>", extra_body={"ignore_eos": True})[1].completion_tokens == 16


def test_ids_give_what_their_text_gives(complete):
    assert complete(list(b"abc"), echo=True) == complete("abc", echo=True)


@pytest.mark.parametrize("prompts", [["abc", "defg"], [list(b"abc"), list(b"defg")]])
def test_a_batch_has_n_choices_for_each_prompt_in_order(complete, engine, prompts):
    choices, usage = complete(prompts, n=2, best_of=2, temperature=1, seed=5, max_tokens=9)
    expected = [
        engine.generate(Raw(text), temperature=1, seed=seed, max_tokens=9).result().text
        for text in ("abc", "defg")
        for seed in (5, 6)
    ]
    assert len(set(expected)) == 4
    assert [choice["text"] for choice in choices] == expected
    assert (usage.prompt_tokens, usage.completion_tokens) == (7, 36)


def test_offsets_count_characters_from_the_start_of_the_prompt(complete):
    (choice,), _ = complete("é<|greet|>", logprobs=0)
    assert choice["text_offset"] == [10, 15, 18, 23, 28]
    assert choice["top_logprobs"] == [
        dict([pair]) for pair in zip(choice["tokens"], choice["token_logprobs"], strict=True)
    ]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echoed_prompt_has_the_scores_that_generating_it_gave(complete, max_tokens):
    (made,), _ = complete("a", logprobs=2, max_tokens=6 + max_tokens)
    choices, usage = complete("a" + made["text"][:6], echo=True, logprobs=2, max_tokens=max_tokens, n=2)
    assert usage.completion_tokens == 2 * max_tokens
    assert [len(likeliest) for likeliest in made["top_logprobs"]] == [2] * (6 + max_tokens)
    for echoed in choices:
        assert (echoed["text"], echoed["finish"]) == ("a" + made["text"], "length")
        assert echoed["tokens"] == list(echoed["text"])
        assert echoed["text_offset"] == list(range(7 + max_tokens))
        assert echoed["token_logprobs"] == [None, *made["token_logprobs"]]
        assert echoed["top_logprobs"] == [None, *made["top_logprobs"]]


def test_the_model_is_listed_under_its_name(client):
    (listed,) = client.models.list()
    assert (listed.id, listed.max_model_len) == (MODEL, CONTEXT)
    assert client.models.retrieve(MODEL) == listed
    with pytest.raises(openai.NotFoundError, match=MODEL):
        client.models.retrieve("another")
