import json

import pytest

from localspec.bench.workload import choose_workload
from localspec.errors import LocalspecError
from localspec.messages.case import Case
from localspec.messages.conversation import Message
from localspec.prompts.reader import Inputs, Reader
from localspec.reporting import Reporter
from testkit.prompt_files import lines, node, read_cases, saved

ENTRIES = [
    {"prompt": "Café?"},
    {"question_id": 81, "category": "writing", "turns": ["One", "Two"], "reference": [""]},
    {
        "category": "agent",
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "List"}]},
            {"role": "assistant", "content": None, "tool_calls": [{"name": "ls"}]},
            {"role": "tool", "content": "a.txt"},
            {"role": "assistant", "content": "The reply that was given."},
        ],
    },
]
CASES = (
    Case("prompts", ("Café?",)),
    Case("writing", ("One", "Two")),
    Case(
        "agent",
        ("a.txt",),
        (
            Message("system", "Be brief."),
            Message("user", "List"),
            Message("assistant", '[{"name": "ls"}]'),
        ),
    ),
)
LINES = "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in ENTRIES)


def read(tmp_path, content, name="prompts.jsonl"):
    return tuple(read_cases(saved(tmp_path / name, content)))


@pytest.mark.parametrize("name", ["prompts.jsonl", "PROMPTS.JSON", "prompts.txt"])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(ENTRIES, indent=2),
        LINES.replace('"prompt"', '"Prompt"').replace('"user"', '"USER"'),
    ],
    ids=["lines", "windows", "utf-16", "array", "capitals"],
)
def test_json_reads_the_same_however_it_was_saved(tmp_path, content, name):
    assert read(tmp_path, content, name) == CASES


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ("One\n\n Two \r\n", ["One", "Two"]),
        ("[INST] One\n{two}", ["[INST] One", "{two}"]),
        ("Fix:\n\n  x = 1\n---\nTwo\n---\n", ["Fix:\n\n  x = 1", "Two"]),
    ],
)
def test_text_has_a_prompt_on_each_line_or_between_rules(tmp_path, content, prompts):
    assert [case.turns[0] for case in read(tmp_path, content, "prompts.txt")] == prompts


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "cut', "not JSON"),
        ('{"frage": "Why?", "id": 1}', 'no prompt. Its keys are "frage", "id". .*--column'),
        ('{"question": "Why?", "query": "How?"}', "several keys may hold the prompt"),
        ('{"prompt": 7}', "is not text"),
        ('{"turns": "One"}', "not a list"),
        ('{"turns": ["One", 2]}', "a turn is not text"),
        ('{"messages": [{"role": "robot", "content": "Hi"}]}', "role is not one of"),
        ("7", "neither an object nor text"),
    ],
)
def test_a_bad_entry_is_named_by_its_line(tmp_path, line, cause):
    with pytest.raises(LocalspecError, match=rf"prompts\.jsonl, line 5: .*{cause}"):
        read(tmp_path, f"{LINES}\n{line}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('["One",\n7]', ", entry 2: this is neither"),
        ('{"Data": ["One",\n7]}', ", entry 2: this is neither"),
        ('["One"]\n["Two", 7]', ", line 2, entry 2: this is neither"),
        ('{"format": "localspec-chat", "version": 2, "messages": []}', ".*newer localspec"),
        ("", " holds no prompts"),
        ("\n \n", " holds no prompts"),
        ("[]", " holds no prompts"),
    ],
)
def test_a_bad_array_a_newer_chat_and_an_empty_file_are_refused(tmp_path, content, message):
    with pytest.raises(LocalspecError, match=rf"prompts\.jsonl{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("above", ["```jsonl", "// exported"])
def test_json_under_a_fence_is_not_read_as_lines(tmp_path, above):
    with pytest.raises(LocalspecError, match="line 1: not JSON"):
        read(tmp_path, f"{above}\n{LINES}", "unnamed")


def test_an_entry_that_asks_nothing_is_skipped_and_counted(tmp_path):
    entries = [
        {"prompt": " "},
        {"prompt": None},
        {"conversations": []},
        {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
        {"custom_id": "1", "url": "/v1/embeddings", "body": {"input": "A text"}},
    ]
    path = saved(tmp_path / "p.jsonl", LINES + lines(entries))
    ((_, content),) = Reader(Inputs([str(path)]), Reporter())
    assert tuple(content.cases) == CASES
    assert content.skipped == {
        "an empty prompt": 2,
        "no text from the user": 2,
        "a request for something other than a reply": 1,
    }


SAID = [("system", "Be brief."), ("user", "One"), ("assistant", "Yes"), ("user", "Two\n\nparts")]
MESSAGES = [{"role": role, "content": text} for role, text in SAID]
SPEAKERS = ("system", "human", "gpt", "human")
SHARED = [{"from": who, "value": text} for who, (_, text) in zip(SPEAKERS, SAID, strict=True)]


@pytest.mark.parametrize(
    "entries",
    [
        MESSAGES,
        [MESSAGES],
        [{"data": [{"prompt": MESSAGES}]}],
        [{"conversations": SHARED}],
        [{"system": "Be brief.", "conversations": SHARED[1:]}],
        [
            {
                "system": "Be brief.",
                "history": [["One", "Yes"]],
                "instruction": "Two",
                "input": "parts",
            }
        ],
        [{"custom_id": "1", "body": {"instructions": "Be brief.", "input": MESSAGES[1:]}}],
    ],
)
def test_a_conversation_keeps_its_history_in_every_format(tmp_path, entries):
    *history, last = (Message(*each) for each in SAID)
    assert read(tmp_path, lines(entries)) == (Case("prompts", (last.content,), tuple(history)),)


def test_an_export_loses_its_tools_thoughts_and_images_and_survives_a_cycle(tmp_path):
    mapping = {
        "a": node("f", "user", {"content_type": "image_asset_pointer"}, "One"),
        "b": node("a", "assistant", "search('x')", recipient="web"),
        "c": node("b", "tool", "Results"),
        "d": node("c", "assistant", content={"content_type": "thoughts", "thoughts": []}),
        "e": node("d", "assistant", "Yes"),
        "f": node("e", "user", {"content_type": "audio_transcription", "text": "Two"}),
    }
    (case,) = read(tmp_path, lines([{"mapping": mapping, "current_node": "f"}]))
    assert case == Case("prompts", ("Two",), (Message("user", "One"), Message("assistant", "Yes")))


def test_categories_ignore_letter_case_across_files_and_a_key_can_be_picked(tmp_path):
    one = saved(tmp_path / "a.jsonl", lines([{"category": "E-Mail", "Frage": "A", "prompt": "x"}]))
    other = saved(tmp_path / "b.csv", "category,prompt\ne-mail ,B")
    reader = Reader(Inputs([str(one), str(other)], ["frage"]), Reporter())
    found = [case for _, content in reader for case in content.cases]
    assert found == [Case("E-Mail", ("A",)), Case("E-Mail", ("B",))]


def test_the_quick_suite_has_one_prompt_of_each_category_of_the_full_one():
    quick, full = (
        choose_workload(Inputs(()), name, None, Reporter(), for_sweep=False).cases
        for name in ("quick", "FULL")
    )
    assert [case.category for case in quick] == list(dict.fromkeys(c.category for c in full))
    assert (len(quick), len(full)) == (9, 18)


def test_a_recorded_call_keeps_the_case_of_its_keys(tmp_path):
    calls = [{"function": {"name": "read", "arguments": {"filePath": "a", "FilePath": "b"}}}]
    said = [{"Role": "assistant", "Tool_Calls": calls}, {"Role": "tool", "Content": "Done"}]
    (case,) = read(tmp_path, lines([{"Messages": said}]))
    assert json.loads(case.history[0].content) == calls
