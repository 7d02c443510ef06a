"""A chat template is a stranger's program: it reaches nothing, and its time, memory and output are limited."""

import pytest
from everkernel._errors import UserError
from everkernel._sandbox.pool import Sandbox
from everkernel.text import InvalidRequest
from everkernel.text._template import ChatTemplate, Rendering


def render(template, text):
    return Rendering(template, {}).add([{"role": "user", "content": text}])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit of 1 s"),
        ("{{ 9 ** (9 ** (messages | length + 8)) }}", "limit of 1 s"),
        ("{{ messages[0].content * 10**10 }}", "limit of 256 MiB"),
        ("{{ messages[0].content.center(10**10) }}", "limit of 256 MiB"),
        ("{% for a in range(99999) %}{{ messages[0].content * 99999 }}{% endfor %}", "limit of 4 MiB"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_template_that_goes_too_far_fails_its_own_turn_alone(source, cause):
    template = ChatTemplate("{% if messages[0].content == 'go' %}" + source + "{% endif %}fine", {}, Sandbox())
    with pytest.raises(InvalidRequest, match=cause):
        render(template, "go")
    assert render(template, "stay") == "fine"


def test_damaged_template_is_explained_at_once():
    with pytest.raises(UserError, match="chat template is damaged"):
        ChatTemplate("{% for", {}, Sandbox())


def test_reply_to_an_interrupted_turn_is_not_taken_for_the_next(interrupt):
    loop = "{% for a in range(99999 if messages[0].content == 'go' else 0) %}{% for b in range(99999) %}"
    template = ChatTemplate(loop + "{% endfor %}{% endfor %}{{ messages[0].content }}", {}, Sandbox())
    interrupt(lambda: render(template, "go"))
    assert render(template, "stay") == "stay"
