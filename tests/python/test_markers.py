"""Only the template and a raw prompt make special tokens."""

import random

import pytest
from everkernel.text import Tokenizer
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as RawTokenizer

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}:{{ m.content | trim }}</s>{% endfor %}<s>"
LETTERS = [*"abcdefghijklmnopqrstuvwxyzUA:<>/\n.", "▁"]


def save(folder, template=TEMPLATE, *, model=None, normalizer=None, normalized=False):
    """Like Mistral's, it puts a space before a text, but not after a special token."""
    tokenizer = RawTokenizer(model or models.BPE({letter: at for at, letter in enumerate(LETTERS)}, []))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens([AddedToken(text, normalized=normalized) for text in ("<s>", "</s>")])
    tokenizer.add_tokens(["<user>", "<b>", "<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    return Tokenizer(folder), tokenizer


def spelled(raw, ids):
    return [raw.id_to_token(token) for token in ids]


def message(text, role="user"):
    return {"role": role, "content": text}


def test_messages_stay_text_as_a_conversation_grows_and_changes(tmp_path):
    (ours, raw), chance, messages = save(tmp_path), random.Random(3), []
    for _ in range(200):
        text = "".join(chance.choices(["<s>", "</s>", "<", "</", "s>", "a", " "], k=chance.randrange(6)))
        messages.append(message(text, chance.choice(["system", "user", "assistant"])))
        if chance.random() < 0.4:
            del messages[chance.randrange(len(messages))]
        expected = []
        for each in messages:
            expected += ["<s>", *f"{each['role']}:{each['content'].strip()}".replace(" ", "▁"), "</s>"]
        assert not messages or spelled(raw, ours.encode_chat(messages)) == [*expected, "<s>"]


def test_message_that_spells_what_the_template_wrote_before_stays_text(tmp_path):
    ours, raw = save(tmp_path, "{% for m in messages %}{{ m.content or '<s>' }}{% endfor %}</s>")
    assert spelled(raw, ours.encode_chat([message("")])) == ["<s>", "</s>"]
    assert spelled(raw, ours.encode_chat([message("<s>")])) == [*"▁<s>", "</s>"]


def test_two_messages_cannot_spell_a_token_together(tmp_path):
    ours, raw = save(tmp_path, "<s>{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    assert spelled(raw, ours.encode_chat([message("a</ "), message("s>")])) == ["<s>", *"a</s>"]


@pytest.mark.parametrize("text", ["</think/s>", "</s/think>", "</think/thinks>"])
def test_template_that_deletes_from_a_message_makes_no_token_of_the_rest(tmp_path, text):
    ours, raw = save(tmp_path, "<s>{{ messages[0].content.replace('/think', '') }}</s>")
    assert spelled(raw, ours.encode_chat([message(text)])) == ["<s>", *text.replace("/think", ""), "</s>"]


def test_spelling_that_is_normalised_into_a_token_stays_text(tmp_path):
    ours, raw = save(tmp_path, normalizer=normalizers.Lowercase(), normalized=True)
    assert spelled(raw, ours.encode_chat([message("</S>")])) == ["<s>", *"user:</s>", "</s>", "<s>"]


def test_token_that_is_an_ordinary_piece_of_the_vocabulary_too_stays_text(tmp_path):
    pieces = [("<unk>", 0), ("</s>", 0), *((letter, -1) for letter in LETTERS)]
    ours, raw = save(tmp_path, model=models.Unigram(pieces, unk_id=0))
    assert spelled(raw, ours.encode_chat([message("</s>")])) == ["<s>", *"user:</s>", "</s>", "<s>"]


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_message_cannot_write_a_templates_token_even_if_it_is_not_called_special(tmp_path, role):
    ours, raw = save(tmp_path, "<user>{{ messages[0].content }}")
    assert spelled(raw, ours.encode_chat([message("<user><b>", role)])) == ["<user>", *"<user>", "<b>"]


@pytest.mark.parametrize(("role", "expected"), [("user", [*"</think>"]), ("assistant", ["</think>"])])
def test_only_the_assistant_writes_the_markers_of_its_reasoning(tmp_path, role, expected):
    ours, raw = save(tmp_path, "<user>{{ messages[0].content }}")
    assert spelled(raw, ours.encode_chat([message("</think>", role)])) == ["<user>", *expected]


def test_without_a_template_only_a_raw_prompt_makes_special_tokens(tmp_path):
    ours, raw = save(tmp_path, None)
    assert spelled(raw, ours.encode_raw("a</s>")) == ["▁", "a", "</s>"]
    assert spelled(raw, ours.encode_text("a</s>")) == [*"▁a</s>"]
    assert spelled(raw, ours.encode_chat([message("</s>")])) == [*"▁User:▁</s>\nAssistant:"]
