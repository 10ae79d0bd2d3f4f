import json
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.errors import LocalspecError
from localspec.messages.conversation import Conversation, Turn
from localspec.messages.saved_chat import SavedChat, Setup, read_chat, save_chat
from localspec.messages.transcript import save_transcript, transcript_messages

CHAT = Conversation("Sé breve", [Turn("Hi\nthere", "Hello 🦊", "hm"), Turn("Stopped")])
MESSAGES = [
    {"role": "system", "content": "Sé breve"},
    {"role": "user", "content": "Hi\nthere"},
    {"role": "assistant", "content": "Hello 🦊", "reasoning": "hm"},
    {"role": "user", "content": "Stopped"},
    {"role": "assistant", "content": ""},
]
VERSION_1 = {"format": "localspec-chat", "version": 1, "model": "m", "messages": MESSAGES}


def test_what_is_saved_is_format_1_and_loads_whole(tmp_path):
    save_chat(SavedChat(CHAT, Setup("m")), tmp_path / "c.json")
    assert json.loads((tmp_path / "c.json").read_bytes()) == VERSION_1
    assert read_chat(tmp_path / "c.json").conversation == CHAT


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(VERSION_1, indent=2).replace("\n", "\r\n").encode("utf-16"),
        json.dumps(VERSION_1).replace('"role": "user"', '"Role": "User"').encode("utf-8-sig"),
        json.dumps(MESSAGES).encode(),
        "\n\n".join(map(json.dumps, MESSAGES[:-1])).encode(),
    ],
)
def test_other_ways_of_saving_it_read_the_same(tmp_path, content):
    (tmp_path / "c.json").write_bytes(content)
    assert read_chat(tmp_path / "c.json").conversation == CHAT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"messages": [,', "line 2: not JSON"),
        ("[" * 100_000, "nested too deeply"),
        ('{"a": 1}', "is not a saved chat"),
        ('[{"role": "user"}]', "message 1: its role or its content is missing"),
        ('{"Messages": [\n\n{"role": "tool", "content": ""}]}', 'json, message 1: the role "to'),
        ('{"role": "user", "content": ""}\n\n{"role": 1}', "line 3, message 2: its role"),
        (json.dumps(VERSION_1 | {"version": 2}), "newer localspec"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_chat_is_explained(tmp_path, content, message):
    (tmp_path / "c.json").write_text(content)
    with pytest.raises(LocalspecError, match=message):
        read_chat(tmp_path / "c.json")


def test_saving_never_replaces_another_kind_of_file(tmp_path):
    (tmp_path / "package.json").write_text("{}")
    with pytest.raises(LocalspecError, match="exists and is not a saved chat"):
        save_chat(SavedChat(CHAT, Setup("m")), tmp_path / "package.json")
    assert (tmp_path / "package.json").read_text() == "{}"


def test_a_setting_that_makes_no_sense_costs_only_itself_and_is_named(tmp_path):
    settings = {"Temperature": 150, "top_p": 7, "seed": 3, "stop": ["x"], "novel": 1}
    (path := tmp_path / "c.json").write_text(json.dumps(VERSION_1 | {"settings": settings}))
    notices = []
    setup = read_chat(path, notice=notices.append).setup
    assert setup.settings == {"temperature": 150, "seed": 3, "stop": ("x",)}
    assert len(notices) == 1 and "top_p" in notices[0]


LINES = ("## System", "## You", "## Assistant", "```", "~~~~py", "Text", "", "<!-- 0123abcd -->")
TEXTS = st.lists(st.sampled_from(LINES), max_size=6).map(lambda it: "\n".join(["Hi", *it]).strip())


@given(TEXTS, st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_markdown_reads_back_whatever_its_texts_hold(tmp_path_factory, system, turns):
    chat = Conversation(system, [Turn(*each, "A thought.") for each in turns])
    save_transcript(chat, "m", path := tmp_path_factory.getbasetemp() / "chat.md")
    read = [each.content.strip() for each in transcript_messages(path.read_text("utf-8"))]
    for got, text in zip(read, [system, *chain(*turns)], strict=True):
        assert got in (text, f"{text}\n```", f"{text}\n~~~~")  # A block of code is closed.


def test_the_markdown_of_the_last_release_reads_back():
    parts = ["<!-- A chat saved by localspec. /save may write it again. -->", "# A chat with m"]
    parts += ["## System", "Be brief.", "## You", "Hi", "## Assistant", "A\n## System\nB", "## You"]
    messages = transcript_messages("\n\n".join([*parts, "More", "## Assistant", "*No answer.*"]))
    read = [each.content.strip() for each in messages]
    assert read == ["Be brief.", "Hi", "A\n## System\nB", "More", ""]
