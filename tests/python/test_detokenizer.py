"""Text streams out in whole characters, and ends at a stop string however the tokens cut it."""

import random

import pytest
from everkernel.text._detokenizer import Detokenizer, Stops
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

LETTERS = "ab  é€語🙂\n"


def byte_level():
    """As in Llama 3. Its merges join the end of one character to the start of the next."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=262, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator(["é€", "a語", "a語", " 🙂", "語é"] * 3, trainer)
    return tokenizer


def byte_fallback():
    """As in Llama 2. It has a token for each byte of a rare character, and drops the space that starts a text."""
    tokens = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def texts(tokenizer, ids, context=()):
    detokenizer = Detokenizer(tokenizer, context)
    return [text for text in (*map(detokenizer.push, ids), detokenizer.flush()) if text]


def until_stop(pieces, stops):
    """The piece <s> is a special token."""
    matcher = Stops(stops)
    return [text for text in (*(matcher.push(each, shown=each != "<s>") for each in pieces), matcher.flush()) if text]


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_text_is_never_cut_inside_a_character(make):
    tokenizer, chance = make(), random.Random(1)
    for _ in range(300):
        text = "".join(chance.choices(LETTERS, k=12))
        ids = tokenizer.encode(text).ids
        assert "".join(texts(tokenizer, ids)) == text
        cut = ids[: chance.randrange(len(ids))]
        shown = "".join(texts(tokenizer, cut))
        assert text.startswith(shown)
        assert shown.startswith(tokenizer.decode(cut).rstrip("\N{REPLACEMENT CHARACTER}"))


def test_each_character_comes_as_soon_as_it_is_whole():
    tokenizer = byte_fallback()
    assert texts(tokenizer, tokenizer.encode("a語🙂b").ids) == ["a", "語", "🙂", "b"]


def test_continuation_keeps_its_first_space():
    tokenizer = byte_fallback()
    prompt, word = tokenizer.encode("b").ids, tokenizer.encode("a").ids
    assert texts(tokenizer, word, prompt) == [" a"]


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_prompt_that_ends_in_a_replacement_character_is_not_repeated(make):
    tokenizer = make()
    ids, prompt = (
        tokenizer.encode("b\N{REPLACEMENT CHARACTER} a").ids,
        tokenizer.encode("b\N{REPLACEMENT CHARACTER}").ids,
    )
    assert "".join(texts(tokenizer, ids[len(prompt) :], prompt)) == " a"


def test_stray_byte_costs_neither_the_text_before_it_nor_that_after():
    tokenizer = byte_fallback()
    ids = [*tokenizer.encode("語").ids, tokenizer.token_to_id("<0xFF>"), *tokenizer.encode("ab").ids]
    assert "".join(texts(tokenizer, ids)) == "語\N{REPLACEMENT CHARACTER} ab"


@pytest.mark.parametrize(
    ("stops", "expected"), [([], "a ab"), (["<s>"], "a"), (["a<s"], ""), (["s> a"], "a"), (["a a"], "a ab")]
)
def test_stop_strings_see_special_tokens_which_are_never_shown(stops, expected):
    assert "".join(until_stop(["a", "<s>", " a", "b"], stops)) == expected


def test_stop_strings_do_not_depend_on_how_the_text_is_cut():
    chance = random.Random(2)

    def word(longest):
        return "".join(chance.choices("abc", k=chance.randint(1, longest)))

    for _ in range(3000):
        pieces, stops = [word(4) for _ in range(4)], [word(5) for _ in range(chance.randrange(3))]
        expected = ""
        for letter in "".join(pieces):
            expected += letter
            if ended := [stop for stop in stops if expected.endswith(stop)]:
                expected = expected.removesuffix(max(ended, key=len))
                break
        assert "".join(until_stop(pieces, stops)) == expected


def test_only_a_possible_stop_is_held_back_and_nothing_is_shown_after_one():
    pieces = ["one E", "ND? two EN", "D. three", "four"]
    assert until_stop(pieces, ["END."]) == ["one ", "END? two "]
