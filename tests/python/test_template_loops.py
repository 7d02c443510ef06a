"""A growing conversation gets the template's own text, though most of its loops' passes are not run again."""

import copy
import json
import random
import sys

import pytest
from chat_models import FAMILIES
from everkernel._sandbox.templates import _ENVIRONMENT, Renderer

EACH = "{%% for m in messages %%}%s{%% endfor %%}"
BACKWARDS = "{%% for m in messages[::-1] %%}%s{%% endfor %%}"
# Each leaves the place of the latest question in `ns.at`.
FORWARD_SEARCH = (
    "{% set ns = namespace(at=-1) %}" + EACH % "{% if m.role == 'user' %}{% set ns.at = loop.index0 %}{% endif %}"
)
SEARCHES = [
    FORWARD_SEARCH,
    "{% set ns = namespace(at=-1) %}{% for i in range(messages | length) %}"
    "{% if messages[i].role == 'user' %}{% set ns.at = i %}{% endif %}{% endfor %}",
    "{% set ns = namespace(open=true, at=messages | length) %}"
    + BACKWARDS
    % "{% set i = messages | length - loop.index %}"
    "{% if ns.open and m.role == 'user' and m %}{% set ns.open, ns.at = false, i %}{% endif %}",
    "{% set ns = namespace(found=false, at=0) %}{% for i in range(messages | length - 1, -1, -1) %}"
    "{% set m = messages[i] %}{% if not ns.found %}{% set ns.found, ns.at = m.role == 'user', i %}{% endif %}"
    "{% endfor %}",
]
NEIGHBOUR = (
    "{%% set near = namespace(role=none) %%}{%% for i in range(%s) %%}{%% if near.role %%}"
    "{%% elif messages[i].role != 'tool' %%}{%% set near.role = messages[i].role %%}{%% endif %%}{%% endfor %%}"
    "{{ near.role }}"
)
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
    *(search + EACH % "{{ m.content if loop.index0 > ns.at }};" for search in SEARCHES),
    *(FORWARD_SEARCH + EACH % f"{{{{ ns.at {sign} loop.index }}}}" for sign in ("<", "<=", "==", "!=", ">=", ">")),
    FORWARD_SEARCH + "{% set at, two = ns.at, 2 %}" + EACH % "{{ loop.index0 >= two }}{{ loop.index0 < at }}",
    FORWARD_SEARCH + "{% set at = messages | length %}" + EACH % "{{ loop.index < at }}{{ loop.index > ns.at }}",
    EACH % (NEIGHBOUR % "loop.index0 - 1, -1, -1"),
    EACH % (NEIGHBOUR % "loop.index, messages | length"),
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
    FORWARD_SEARCH + EACH % "{{ loop.index > ns.at }}{{ ns.at }}",
    "{% set ns = namespace(at=0) %}{% set o = ns if messages | length is odd else namespace(at=0) %}"
    + EACH % "{% set o.at = 9 %}{{ loop.index > ns.at }}",
    "{% macro f() %}{% endmacro %}{% if messages | length is odd %}{% set f = 3 %}{% endif %}"
    + EACH % "{{ loop.index == f }}",
    "{% set kwargs = messages | length %}" + EACH % "{{ kwargs }}",
    "{% set g = messages | map(attribute='role') %}{% for r in g %}{{ r }}{% break %}{% endfor %}|{{ g | join }}",
    EACH % "{% set m.content %}<{{ m.content }}>{% endset %}{{ m.content }}{{ loop.last }}",
    EACH % "{{ dict.update(m, content='<' ~ m.content) }}{{ m.content }}{{ loop.last }}",
    FORWARD_SEARCH + EACH % "{{ loop.index + 3 > ns.at }}",
    FORWARD_SEARCH + EACH % "{{ loop.index > ns.at }}{% set ns.at = 1 %}",
    FORWARD_SEARCH + "{% set same = ns %}" + EACH % "{{ loop.index > ns.at }}{% set same.at = same.at - 2 %}",
    FORWARD_SEARCH + "{% macro f() %}{{ ns.at }}{% endmacro %}" + EACH % "{{ loop.index > ns.at }}{{ f() }}",
    FORWARD_SEARCH + EACH % "{% for _ in range(30) %}{{ loop.index > ns.at }}{% endfor %}",
    "{% set at = 20 - messages | length %}" + EACH % "{{ loop.index > at }}",
    "{% set at = [3, 7.5, 9, 2.5][messages | length % 4] %}" + EACH % "{{ loop.index > at }}",
    "{% set last = {'at': 9 - messages | length} %}" + EACH % "{{ loop.index > last.at }}",
    EACH % "{% for i in range(loop.index, messages | length) %}{{ i }}{% endfor %}",
    EACH % "{% for i in range(0, messages | length) %}{{ loop.length }}{% break %}{% endfor %}",
    "{% for i in range(messages | length % 3, messages | length) %}{{ i }}{% endfor %}",
    "{% set ns = namespace() %}{% macro f(m) %}{% set ns.x = m.role %}{% endmacro %}" + EACH % "{{ ns.x }}{{ f(m) }}",
    "{% for m in messages[::-1] %}{{ m.content }}{% endfor %}",
    "{% for m in messages[-3:] %}{{ loop.index }}{{ m.content }}{% endfor %}",
    "{% for i in range(messages | length) %}{{ messages[i].content }}{{ messages[i + 1] is defined }}{% endfor %}",
    "{% for m in messages if m.role == 'user' %}{{ loop.last }}{% else %}none{% endfor %}",
    "{% for k, v in messages[-1].items() %}{{ k }}={{ v }}{% endfor %}",
    "{% filter upper %}" + EACH % "{{ m.content }}" + "{% endfilter %}",
    "{% set text %}" + EACH % "{{ m.content }}" + "{% endset %}{{ text | reverse }}",
]
# These look like a search that has ended, but their later passes still count.
UNFINISHED = [
    "{% set ns = namespace(on=false, n=0) %}" + loop + "{{ ns.n }}"
    for loop in (
        BACKWARDS % "{% if m.content and true %}x{% endif %}",
        BACKWARDS % "{% if ns.on or m.content %}x{% endif %}",
        BACKWARDS % "{% if ns.on %}x{% else %}y{% endif %}",
        BACKWARDS % "{% if ns.on %}x{% elif m.content %}y{% endif %}",
        BACKWARDS % "{% if loop.last %}x{% endif %}",
        BACKWARDS % "y{% if ns.on %}x{% endif %}",
        BACKWARDS % "{% if ns.on %}x{% endif %}y",
        BACKWARDS % "{% set ns.n = loop.index %}{% if ns.on %}x{% endif %}",
        BACKWARDS % "{% if ns.on %}x{% endif %}{% else %}none",
        BACKWARDS % "{% if not ns.on %}{% set ns.on, ns.kept = true, loop %}{% endif %}" + "{{ ns.kept.index }}",
        "{% for i in range(messages | length) %}{% set m = messages[i] %}{% if m.content %}x{% endif %}{% endfor %}",
        "{% set g = messages | select %}{% for m in g %}{% if ns.on %}x{% endif %}{% endfor %}{{ g | list }}",
    )
]
ALL = LOCAL + REWRITING + UNFINISHED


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


@pytest.mark.parametrize("source", ALL, ids=range(len(ALL)))
def test_text_is_always_that_of_the_whole_conversation(source):
    as_written = _ENVIRONMENT.from_string(source)
    for seed in range(5):
        for messages, text in grow(source, 12, seed):
            assert text == as_written.render(messages=copy.deepcopy(messages))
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


@pytest.mark.parametrize(
    "head", ["m in messages[::-1] %}{% set x = m.a.b %}", "(key,) in messages[::-1] %}"], ids=["set", "unpacking"]
)
def test_search_that_has_ended_still_fails_where_the_template_would(head):
    source = "{% set ns = namespace() %}{% for " + head + "{% if ns.on %}x{% endif %}{% endfor %}"
    assert Renderer().render(0, None, 0, [{}, {"a": {}}], (source, {}))[0] == "refused"


@pytest.mark.parametrize("fresh", ["strftime_now('%f')", "range(10000) | random"])
def test_what_time_or_chance_decides_is_written_anew(fresh):
    texts = [text for _, text in grow(EACH % f"{{{{ {fresh} }}}};", 8, 0)]
    assert len({text.partition(";")[0] for text in texts[2:]}) > 1


def test_limit_on_output_counts_the_text_that_is_kept():
    renderer, opening, message = Renderer(), (EACH % "{{ m * 2**20 }}", {}), ["é"]
    outcomes = [renderer.render(0, 1, known, message, None if known else opening)[0] for known in range(3)]
    assert outcomes == ["text", "text", "output"]
