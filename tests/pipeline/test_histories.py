"""Any sequence of roles and parts, on every published template."""

from itertools import count

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from localspec.messages.conversation import Message, ToolCall
from localspec.pipeline.history.tidy import NO_RESULT, tidied
from localspec.pipeline.tools.tool import Tool
from testkit.replies import chat_templates, prompt_of

TOOL = Tool("look", "Looks about.", {"properties": {"at": {"type": "string"}}})
IDS = st.sampled_from(["a", "b", ""])
# A role, whether it has text, whether it has reasoning, the ids of its calls, and its result's id.
TURNS = st.tuples(
    st.sampled_from(["system", "user", "assistant", "assistant", "tool"]),
    st.booleans(),
    st.booleans(),
    st.lists(IDS, max_size=2),
    IDS,
)
LOOP = [
    ("system", True, False, [], ""),
    ("user", True, False, [], ""),
    ("assistant", True, True, ["a", "b"], ""),
    ("tool", True, False, [], "b"),
    ("user", True, False, [], ""),
    ("tool", True, False, [], "a"),
]


def written(turns):
    """The messages, and all that was said in them."""
    numbers, said, messages = count(), [], []

    def text():
        said.append(f"Text{next(numbers)}.")
        return said[-1]

    for role, has_text, has_reasoning, ids, call_id in turns:
        blank, reasoning = (" ", "Hm.") if has_reasoning else ("", "")
        content = text() if has_text else blank
        if role == "assistant":
            calls = tuple(ToolCall("look", {"at": text()}, each) for each in ids)
            messages.append(Message(role, content, reasoning, calls))
        else:
            messages.append(Message(role, content, call_id=call_id))
    return messages, said


@pytest.mark.parametrize("name", chat_templates())
def test_no_history_is_refused_and_no_text_is_lost(open_template, name):
    processor = open_template(name)

    @settings(max_examples=40)
    @given(st.lists(TURNS, min_size=1, max_size=7), st.booleans())
    @example(LOOP, True)
    @example(LOOP[:4], True)
    @example(LOOP[2:4], False)
    def check(turns, has_tools):
        messages, said = written(turns)
        tools = [TOOL] if has_tools else []
        said += [tool.description for tool in tools]
        text = prompt_of(processor, messages, tools=tools).text
        assert [each for each in said if each not in text] == []

    check()


def test_each_call_is_followed_by_its_own_result():
    mismatched = [("assistant", False, False, ["a"], ""), ("tool", True, False, [], "c")]
    messages, _ = written([*LOOP, *mismatched])
    _, _, first, a, b, _, second, unanswered, stray = tidied(messages)
    assert [a.content, b.content, unanswered.content] == ["Text7.", "Text5.", NO_RESULT]
    called = [call.id for call in (*first.calls, *second.calls)]
    assert called == [a.call_id, b.call_id, unanswered.call_id]
    assert stray.role == "user" and stray.content.endswith("Text9.")


@pytest.mark.parametrize("name", ["Qwen3-Coder", "Mistral-Small-3.2-24B-Instruct-2506", "none"])
def test_a_repaired_history_keeps_its_prefix_as_it_grows(open_template, name):
    def prompt(turns):
        return prompt_of(open_template(name), written(turns)[0], tools=[TOOL]).text

    stopped = [LOOP[0], *LOOP[2:5]]
    earlier = prompt(stopped)
    assert prompt([*stopped, *LOOP[2:4]]).startswith(earlier[: earlier.index("Text5.")])
