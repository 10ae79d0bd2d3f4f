"""`chats --search` and `chats --export`, with no model on the machine."""

import pytest

from localspec.chat.library import chat_path
from localspec.messages.conversation import Conversation, Turn
from localspec.messages.saved_chat import SavedChat, Setup, read_chat, save_chat
from testkit.clients.commands import error_of, run, run_json

BREAD = [
    Turn("How do I bake?", "First " + "wait, " * 50 + "and feed the SOURDOUGH\nstarter \x1b[2J."),
    Turn("In Zu\u0308rich too?", "Yes. The starter likes it cool.", "It is cold there."),
]


@pytest.fixture(autouse=True)
def chats():
    for name, turns in (("my bread", BREAD), ("cars", [Turn("Why no start?", "The starter.")])):
        setup = Setup("qwen3-8b:Q4_K_M", automatic=True)
        save_chat(SavedChat(Conversation("Be brief.", turns), setup), chat_path(name))


def test_a_search_shows_where_it_matched_and_how_to_reopen_the_chat():
    text = run("chats", "--search", "sourdough starter").stdout
    title, best, other, command = text.splitlines()
    assert title.endswith("2 turns: How do I bake?") and other.startswith("  answer 2: Yes.")
    assert best.startswith("  answer 1: …") and "SOURDOUGH starter" in best and "\x1b" not in best
    assert command.replace('"', "'") == "  localspec chat --resume 'my bread'"
    (found,) = run_json("chats", "--search", "ZÜRICH cold")["chats"]
    assert [(it["turn"], it["part"]) for it in found["matches"]] == [
        (2, "question"),
        (2, "reasoning"),
    ]
    assert run("chats", "--search", "starter .*").stdout == "No saved chat has those words.\n"


def test_an_export_is_markdown_or_json_and_overwrites_no_other_file(tmp_path):
    printed = run("chats", "--export", "my").stdout
    assert "# A chat with qwen3-8b:Q4_K_M" in printed and BREAD[0].answer in printed
    for name in ("bread.md", "bread.json"):
        run_json("chats", "--export", "my bread", "--out", tmp_path / name)
    assert (tmp_path / "bread.md").read_text("utf-8") == printed
    conversation, setup = read_chat(tmp_path / "bread.json")
    assert conversation.turns == BREAD and not setup.automatic
    (notes := tmp_path / "notes.md").write_text("Mine")
    assert "did not write it" in error_of("chats", "--export", "cars", "--out", notes)
    assert notes.read_text() == "Mine"
