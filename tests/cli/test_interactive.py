"""The interactive chat, through a pseudo-terminal."""

import json
import re

import pytest

from testkit.clients.chats import PASTE, SHORT
from testkit.clients.commands import Terminal
from testkit.models.tiny import write_tiny_model


def saved_messages(terminal, tmp_path):
    assert "Saved to" in terminal.enter(f"/save {tmp_path / 'chat.json'}")
    messages = json.loads((tmp_path / "chat.json").read_text())["messages"]
    return [message["content"] for message in messages]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_real_reply_taller_than_a_narrow_window(smollm2, tmp_path, no_color):
    model = smollm2("135M", "Q4_0")
    arguments = ("--draft", model, "--draft-tokens", 3, "--temperature", 0, "--max-tokens", 150)
    window = {"columns": 60, "rows": 12, "NO_COLOR": no_color}
    with Terminal("chat", model, *arguments, "--tint", **window) as terminal:
        terminal.type_at_prompt("Write a long story about a fox.\r")
        terminal.wait_for_match(  # the meter
            r"╭─.*CPU.*╮\n│ .*tok/s +[▁-█]+.*\(est\.\) │\n│.*% accepted.*tokens/step │\n"
            r"│ ● ×3 .*/8,192 ctx │\n╰.*╯"
        )
        terminal.wait_for("150 tokens")
        terminal.wait_for_prompt()
        shown = terminal.text.partition("a fox.")[2].partition("cut off")[0]
        cells = [cell for row in terminal.cells for cell in row]
        reply = saved_messages(terminal, tmp_path)[-1]

    # Every word once, in order, and nothing left of the meter.
    assert re.findall(r"\w+", shown) == re.findall(r"\w+", reply)
    assert shown.count("\n") > 12
    assert any(cell.reverse if no_color else cell.bg != "default" for cell in cells)
    assert all(cell.fg == cell.bg == "default" for cell in cells) == bool(no_color)


def test_ctrl_c_stops_the_reply_and_keeps_the_conversation(endless, tmp_path):
    with Terminal("chat", endless, "--ctx", 200_000, "--seed", 1) as terminal:
        terminal.type_at_prompt("Go on for ever\r")
        terminal.wait_for("accepted")
        terminal.child.send("\x14")  # Ctrl-T
        terminal.wait_for("╰─  lookup")
        terminal.child.send("\x03")
        terminal.wait_for("stopped")
        question, answer = saved_messages(terminal, tmp_path)
        assert question == "Go on for ever" and answer
        terminal.child.send("\x03")
        terminal.wait_for("Ctrl-D leaves")
        terminal.type_at_prompt("\x04")
        assert terminal.exit_status() == 0


def test_editing_history_and_a_multi_line_paste(tiny, tmp_path):
    with Terminal("chat", tiny, *SHORT) as terminal:
        terminal.enter(PASTE.format("first line\rsecond line"))
        terminal.enter("world\x01hello ")  # Ctrl-A
        terminal.enter("/usr/bin is a folder")
        questions = ["first line\nsecond line", "hello world", "/usr/bin is a folder"]
        assert saved_messages(terminal, tmp_path)[::2] == questions
    with Terminal("chat", tiny, *SHORT) as terminal:
        terminal.type_at_prompt("\x1b[A")
        terminal.wait_for("> /save")


def test_the_commands_on_the_conversation(tiny, tmp_path):
    with Terminal("chat", tiny, *SHORT) as terminal:
        listed = set(re.findall(r"^/(\w+)", terminal.enter("/help"), re.MULTILINE))
        assert listed >= {"clear", "system", "retry", "stats", "draft", "save", "load", "exit"}
        assert "nothing to retry" in terminal.enter("/retry")
        assert "not a command" in terminal.enter("/bogus")
        assert "Be [bold]brief" in terminal.enter("/system Be [bold]brief")
        assert "12 tokens" in terminal.enter("Hi")
        first = saved_messages(terminal, tmp_path)
        terminal.enter("/retry")
        second = saved_messages(terminal, tmp_path)
        assert second[:2] == first[:2] == ["Be [bold]brief", "Hi"]
        assert len(second) == 3 and second[2] != first[2]
        assert re.search(r"Reply tokens +12 +24", terminal.enter("/stats"))

        terminal.enter("/save kept")
        terminal.enter("/clear")
        assert saved_messages(terminal, tmp_path) == ["Be [bold]brief"]
        assert "kept" in terminal.enter("/load")
        assert "Loaded 1 turn" in terminal.enter("/load kept")
        assert "No saved chat is named" in terminal.enter("/load missing")
        assert saved_messages(terminal, tmp_path) == second
        terminal.child.send("/exit\r")
        assert terminal.exit_status() == 0


def test_draft_switches_without_a_reload_and_a_failure_keeps_the_draft(tiny, aborting, tmp_path):
    draft = write_tiny_model(tmp_path / "small draft.gguf")
    with Terminal("chat", tiny, *SHORT) as terminal:
        assert "Drafting is off" in terminal.enter("/draft off")
        assert "accepted" not in terminal.enter("Hi")
        terminal.raw = ""
        assert "with small draft, 3 tokens a step" in terminal.enter(f'/draft "{draft}" 3')
        assert "100% accepted" in terminal.enter("Again")
        assert "Loading small draft" in terminal.raw and "Loading tiny" not in terminal.raw
        assert "There is no file" in terminal.enter("/draft nothing.gguf")
        assert "llama.cpp crashes on aborting" in terminal.enter(f"/draft {aborting}")
        assert "with small draft" in terminal.enter("/draft")
        assert "Drafting with lookup." in terminal.enter("/draft auto")


def test_a_full_context_drops_the_oldest_turns_and_says_so(tiny, tmp_path):
    with Terminal("chat", tiny, *SHORT, "--ctx", 128) as terminal:
        shown = [terminal.enter(f"Question {number}") for number in range(4)]
        assert ["dropped the oldest" in text for text in shown] == [False, False, False, True]
        assert "leaves no room" in terminal.enter("long " * 30)
        assert len(saved_messages(terminal, tmp_path)) == 8
