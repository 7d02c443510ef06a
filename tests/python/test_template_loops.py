"""A growing conversation gets the template's own text, though most of its loops' passes are not run again."""

import json
import random
import sys

import pytest
from chat_models import FAMILIES
from everkernel._sandbox.templates import Renderer

EACH = "{%% for m in messages %%}%s{%% endfor %%}"
# These take the same work for each new message.
LOCAL = [
    *(template for name, (template, _, _) in FAMILIES.items() if name != "plain"),
    EACH % "{% if loop.first and messages[0].role != 'system' %}S{% endif %}{{ m.content }}"
    + "{{ messages | length }}",
    EACH % "{{ loop.index }}{{ m.content }}{% if loop.last or messages[loop.index0 + 1].role != m.role %}.{% endif %}",
    EACH % "{{ loop.previtem and loop.previtem.role }}{{ loop.nextitem and loop.nextitem.role }}",
    "{% if messages[0].role == 'system' %}{% set messages = messages[1:] %}{% endif %}" + EACH % "{{ m | tojson }}",
    "{% macro year() %}{{ strftime_now('%Y') | length }}{% endmacro %}{{ year() }}" + EACH % "{{ m.content }}",
    "{% set ns = namespace(n=0) %}" + EACH % "{% set ns.n = ns.n + m.content | length %}{{ ns.n }}" + "={{ ns.n }}",
    "{% macro show(m) %}{{ sign }}{{ m.content }}{% endmacro %}{% set sign = '#' %}" + EACH % "{{ show(m) }}",
    EACH % "{% for c in m.content[:loop.index0 % 3] %}{{ loop.last }}{% endfor %}{% generation %}x{% endgeneration %}",
    "{% if true %}"
    + EACH % "{% if not m.content %}{% continue %}{% endif %}{% set c = m.content %}{{ c }}é"
    + "{% endif %}",
]
# In each of these, a new message changes what was written for earlier ones, by one way or another.
REWRITING = [
    EACH % "{{ loop.length }}",
    EACH % "{{ loop.revindex }}{{ loop.revindex0 }}",
    EACH % "{{ loop['length'] }}",
    EACH % "{% set outer = loop %}{{ outer.length }}",
    EACH % "{{ messages[-1].content }}",
    EACH % "{{ messages[loop.index0 - 1].content }}",
    EACH % "{{ messages[7] is defined }}",
    EACH % "{{ messages[loop.index:] | length }}",
    EACH % "{% set all = messages %}{{ all[-1].role }}",
    EACH % "{% if m.content == 'a' %}{{ messages | length }}{% endif %}-",
    EACH % "{% for other in messages %}{{ other.content }}{% endfor %}",
    EACH % "{% if m.content == 'b' and not loop.last %}{% break %}{% endif %}{{ m.content }}",
    EACH % "{{ loop.cycle('a', 'b') }}{{ loop.changed(m.role) }}",
    "{{ messages | length }}" + EACH % "{{ m.content }}",
    "{% set last = messages[-1] %}" + EACH % "{{ last.content }}",
    "{% set last = messages[-1] %}" + EACH % "{{ last is sameas m }}",
    "{% set one = [1, true, 1.0][messages | length % 3] %}" + EACH % "{{ one }}",
    "{% set n = messages | length %}{% macro f() %}{{ n }}{% endmacro %}" + EACH % "{{ f() }}",
    "{% macro f() %}{{ messages[-1].role }}{% endmacro %}" + EACH % "{{ f() }}",
    "{% macro f() %}f{% endmacro %}{% macro g() %}g{% endmacro %}{% set h = [f, g][messages | length % 2] %}"
    + EACH % "{{ h() }}",
    "{% macro f() %}{{ messages | length }}{% endmacro %}{% set g = f %}" + EACH % "{{ g() }}",
    "{% macro f() %}{{ messages | length }}{% endmacro %}{% macro g() %}{{ f() }}{% endmacro %}" + EACH % "{{ g() }}",
    "{% set c = cycler(1, 2, 3) %}" + EACH % "{{ c.next() }}" + "{{ c.next() }}",
    "{% set ns = namespace(c=0) %}"
    + EACH % "{% set ns.c = ns.c or cycler(1, 2) %}{{ ns.c.next() }}"
    + "{{ ns.c.next() }}",
    "{% set ns = namespace(at=0) %}"
    + EACH % "{% if m.role == 'user' %}{% set ns.at = loop.index %}{% endif %}"
    + EACH % "{{ m.content if loop.index > ns.at }};",
    "{% set ns = namespace() %}{% macro f(m) %}{% set ns.x = m.role %}{% endmacro %}" + EACH % "{{ ns.x }}{{ f(m) }}",
    "{% for m in messages[::-1] %}{{ m.content }}{% endfor %}",
    "{% for m in messages[-3:] %}{{ loop.index }}{{ m.content }}{% endfor %}",
    "{% for i in range(messages | length) %}{{ messages[i].content }}{{ messages[i + 1] is defined }}{% endfor %}",
    "{% for m in messages if m.role == 'user' %}{{ loop.last }}{% else %}none{% endfor %}",
    "{% for k, v in messages[-1].items() %}{{ k }}={{ v }}{% endfor %}",
    "{% filter upper %}" + EACH % "{{ m.content }}" + "{% endfilter %}",
    "{% set text %}" + EACH % "{{ m.content }}" + "{% endset %}{{ text | reverse }}",
]


def grow(source, turns, seed):
    """Yields the messages and their text, as a few are added at a time."""
    renderer, chance, messages, text = Renderer(), random.Random(seed), [], ""
    for _ in range(turns):
        roles = chance.choices(["system", "user", "assistant", "tool"], k=chance.randint(1, 2))
        new = [{"role": role, "content": chance.choice(["", "a", "b", "long é"])} for role in roles]
        outcome, value = renderer.render(
            0, 1, len(messages), json.loads(json.dumps(new)), None if messages else (source, {})
        )
        assert outcome == "text", value
        messages, text = messages + new, text[: value[0]] + value[1]
        yield messages, text


@pytest.mark.parametrize("source", LOCAL + REWRITING, ids=range(len(LOCAL + REWRITING)))
def test_text_is_always_that_of_the_whole_conversation(source):
    for seed in range(5):
        for messages, text in grow(source, 12, seed):
            assert Renderer().render(0, None, 0, messages, (source, {})) == ("text", (0, text))


@pytest.mark.parametrize("source", LOCAL, ids=range(len(LOCAL)))
def test_ten_times_the_turns_make_at_most_25_times_the_calls(source):
    next(grow(source, 1, 0))  # It is compiled once.
    calls, totals = [], []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        totals.extend(len(calls) for _ in grow(source, 200, 0))
    finally:
        sys.setprofile(None)
    assert totals[199] <= 25 * totals[19]


@pytest.mark.parametrize("fresh", ["strftime_now('%f')", "range(10000) | random"])
def test_what_time_or_chance_decides_is_written_anew(fresh):
    texts = [text for _, text in grow(EACH % f"{{{{ {fresh} }}}};", 8, 0)]
    assert len({text.partition(";")[0] for text in texts[2:]}) > 1


def test_limit_on_output_counts_the_text_that_is_kept():
    renderer, opening, message = Renderer(), (EACH % "{{ m * 2**20 }}", {}), ["é"]
    outcomes = [renderer.render(0, 1, known, message, None if known else opening)[0] for known in range(3)]
    assert outcomes == ["text", "text", "output"]
