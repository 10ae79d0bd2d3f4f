import pytest

from localspec.errors import LocalspecError
from localspec.messages.conversation import Message
from localspec.pipeline.template import ChatTemplate

HELLO = [Message("user", "Hello")]


def render(source, messages=HELLO, reasoning=None):
    return ChatTemplate(source, "test", bos="<s>", eos="</s>").render(messages, reasoning)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[-1].__subclasses__() }}",
        "{{ raise_exception.__globals__['json'] }}",
        "{{ messages.clear() }}",
        "{% include 'pyproject.toml' %}",
        "{% for n in range(10**9) %}{% endfor %}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(LocalspecError, match="chat template of test failed"):
        render(source)


def test_a_message_is_never_read_as_a_template():
    text = "{{ 6*7 }} <b>"
    assert render("{{ messages[0].content }}", [Message("user", text)]) == text


def test_the_helpers_that_publishers_use():
    source = (
        "{{ bos_token }}{% generation %}{{ {'a': '<é>'} | tojson }}{% endgeneration %}"
        "{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}{{ strftime_now('%%') }}{{ eos_token }}"
    )
    assert render(source) == '<s>{"a": "<é>"}1%</s>'


@pytest.mark.parametrize("instead", ["{{ raise_exception('no') }}", ""], ids=["refused", "dropped"])
def test_a_system_message_that_a_template_will_not_take_joins_the_first_question(instead):
    source = "{% for m in messages %}{% if m.role != 'system' %}[{{ m.content }}]{% else %}"
    source += instead + "{% endif %}{% endfor %}"
    assert render(source, [Message("system", "Be brief"), *HELLO]) == "[Be brief\n\nHello]"


def test_reasoning_switches_and_levels_are_detected():
    switch = ChatTemplate("{{ enable_thinking }}", "test")
    levels = ChatTemplate("{{ reasoning_effort | default('medium') }}", "test")
    assert [switch.render(HELLO, each) for each in (None, "on", "off")] == ["", "True", "False"]
    assert levels.render(HELLO, "high") == "high"
    assert (switch.obeys("off"), switch.obeys("low")) == (True, False)
    assert (levels.obeys("off"), levels.obeys("low")) == (False, True)


def test_a_file_that_is_no_template_is_refused():
    with pytest.raises(LocalspecError, match="leaves out the user's message"):
        ChatTemplate("Shopping list", "test").check()


@pytest.mark.parametrize(
    "source",
    ["{{" + "(" * 3000 + "1" + ")" * 3000 + "}}", "{% for a in b %}" * 30 + "{% endfor %}" * 30],
    ids=["brackets", "loops"],
)
def test_a_template_that_python_cannot_compile_is_refused(source):
    with pytest.raises(LocalspecError, match="nested too deeply"):
        ChatTemplate(source, "test")
