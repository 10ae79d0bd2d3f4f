"""Saving and reopening chats, through a pseudo-terminal."""

import json
import os
import re
import shutil
import signal
import stat
from pathlib import Path

import pytest

from testkit.clients.chats import PASTE, SHORT, latest_messages
from testkit.clients.commands import (
    Terminal,
    error_of,
    limited,
    linux_only,
    posix_only,
    run,
    run_json,
)
from testkit.surroundings.other_programs import place


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def leave(terminal):
    terminal.type_at_prompt("\x04")
    assert terminal.exit_status() == 0


def start_endless_reply(terminal, question):
    terminal.enter("/set max_tokens default")
    terminal.child.send(f"{question}\r")
    terminal.wait_for_match(r"│ [\d.]+ tok/s")


def test_a_kill_in_the_fifth_reply_keeps_four_turns_and_the_question(endless):
    with Terminal("chat", endless, *SHORT, "--ctx", 200_000, "--system", "Be brief.") as terminal:
        for number in range(1, 5):
            terminal.enter(f"Question {number}")
        answers = latest_messages()[2::2]
        start_endless_reply(terminal, "Question 5")
        terminal.child.kill(signal.SIGKILL)
    assert len(answers) == 4 and all(answers)
    with Terminal("chat", "--continue", "--max-tokens", 12) as terminal:
        terminal.wait_for("The last question has no answer")
        turns = [f"> Question {number} {answer}" for number, answer in enumerate(answers, 1)]
        assert " ".join([*turns, "> Question 5"]) in " ".join(terminal.text.split())
        terminal.enter("/retry")
    system, *messages = latest_messages()
    assert (system, len(messages), messages[1:8:2]) == ("Be brief.", 10, answers) and messages[9]
    assert len(run_json("chats")["chats"]) == 1


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("is_replying", [True, False])
def test_a_signal_leaves_the_terminal_usable_and_the_reply_saved(endless, ending, is_replying):
    with Terminal("chat", endless, *SHORT, "--ctx", 200_000) as terminal:
        terminal.enter("Hi")
        if is_replying:
            start_endless_reply(terminal, "Go on")
            assert terminal.screen.cursor.hidden
        assert not terminal.child.getecho()
        terminal.child.kill(number := getattr(signal, ending))
        terminal.exit_status()
        assert terminal.child.signalstatus == number and "Traceback" not in terminal.raw
        assert terminal.child.getecho() and not terminal.screen.cursor.hidden
        assert terminal.raw.rfind("\x1b[?2004l") > terminal.raw.rfind("\x1b[?2004h")
    assert len(messages := latest_messages()) == (4 if is_replying else 2) and all(messages)


def test_a_chat_of_the_first_release_opens_whole_and_stays_as_it_is(tiny, home):
    sample = Path(__file__).parents[1] / "release/7395e8a/home/chats/harbour.json"
    text = sample.read_text("utf-8").replace("$folder", str(tiny.parent))
    (old := place(home / "chats/harbour.json")).write_text(text, "utf-8")
    with Terminal("chat", "--continue", *SHORT) as terminal:
        terminal.wait_for("jwabjzrje")
        assert "> Where is the café?" in terminal.text
        terminal.enter("And the harbour?")
    earlier = ["Be brief.", "Where is the café?", "jwabjzrje"]
    assert latest_messages()[:4] == [*earlier, "And the harbour?"]
    assert old.read_text("utf-8") == text and mode(home / "chats") == 0o700


def test_chats_are_listed_chosen_and_deleted(tiny, home):
    assert "no saved chat" in error_of("chat", "--continue", "-p", "Hi")
    with Terminal("chat", tiny, *SHORT) as terminal:
        terminal.enter("/set temperature 0.25")
        for question in ("About " + PASTE.format("[bold]boats"), "About tides", "About gulls"):
            terminal.enter(question)
            assert "The last chat is saved as" in terminal.enter("/clear")
        assert re.search(r"gulls.*tides.*\[bold\]boats", terminal.enter("/chats"), re.DOTALL)
    gulls, tides, boats = (each["name"] for each in run_json("chats")["chats"])
    with Terminal("chat", "--resume") as terminal:
        terminal.wait_for("Number")
        terminal.child.send("2\r")
        terminal.wait_for("> About tides")
        assert "0.25" in terminal.enter("/set temperature")
        assert "Deleted" in terminal.enter(f"/delete {gulls}")
        assert "No saved chat is named" in terminal.enter("/delete nothing")
    history = (home / "history").read_text()
    assert "gulls" not in history and "tides" in history
    assert run_json("chat", "--resume", boats, "-p", "More")["chat"] == boats
    listed = run_json("chats")["chats"]
    assert [(it["name"], it["turns"]) for it in listed] == [(boats, 2), (tides, 1)]
    assert "not among the chats" in error_of("chats", "--delete", tiny)
    assert "--yes" in error_of("chats", "--delete-all")
    assert run_json("chats", "--delete-all", "--yes")["deleted"] == [boats, tides]
    assert not any((home / "chats").iterdir()) and not (home / "history").read_text()


def test_two_windows_on_one_chat_lose_no_turn(tiny):
    run_json("chat", tiny, "First", *SHORT, "--save")
    with Terminal("chat", "-c") as one, Terminal("chat", "-c") as other:
        one.wait_for_prompt(), other.wait_for_prompt()
        one.enter("Left")
        left = latest_messages()[::2]
        other.enter("Right")
    assert (left, latest_messages()[::2]) == (["First", "Left"], ["First", "Right"])
    assert [each["turns"] for each in run_json("chats")["chats"]] == [2, 2]


def test_no_save_and_a_script_keep_nothing(tiny, home):
    with Terminal("chat", tiny, *SHORT, "--no-save") as terminal:
        terminal.enter("A secret")
        terminal.enter("/clear")
        leave(terminal)
    assert [path.name for path in home.iterdir()] == ["calibration"]
    assert run_json("chat", tiny, "A secret", *SHORT)["chat"] is None
    assert not any(b"secret" in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_what_is_saved_is_private_and_an_old_file_keeps_its_mode_and_links(
    tiny, home, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.md").write_text("# My notes")
    with Terminal("chat", tiny, *SHORT) as terminal:
        terminal.enter("```py\x1b\rcut off")
        for name in ("kept", "notes.md", "real.json", "shared.json"):
            terminal.enter(f"/save {name}")
        made = [home / "history", *home.glob("chats/*"), *tmp_path.glob("[nrs]*.*")]
        assert [mode(path) for path in made] == [0o600] * 6
        (tmp_path / "link.json").symlink_to("real.json")
        os.link("notes.md", "twin.md")
        (tmp_path / "shared.json").chmod(0o640)
        terminal.enter("Second")
        for name in ("link.json", "notes.md", "shared.json"):
            terminal.enter(f"/save {name}")
        assert "localspec did not write it" in " ".join(terminal.enter("/save theirs.md").split())
    assert (tmp_path / "link.json").is_symlink()
    assert "Second" in (tmp_path / "real.json").read_text()
    assert (mode(tmp_path / "real.json"), mode(tmp_path / "shared.json")) == (0o600, 0o640)
    assert (tmp_path / "theirs.md").read_text() == "# My notes"
    _, first, _, second = latest_messages()
    assert (tmp_path / "twin.md").read_text().split("\n\n")[1:] == [
        *("# A chat with tiny", "## You", "```py\ncut off\n```", "## Assistant", first),
        *("## You", "Second", "## Assistant", f"{second}\n"),
    ]


@pytest.mark.parametrize(
    "fault", ["folder", "home is a file", pytest.param("full", marks=linux_only)]
)
def test_a_file_that_cannot_be_written_does_not_stop_the_chat(tiny, home, fault):
    if fault == "home is a file":
        home.touch()
    else:
        place(home / "chats").touch()
    if fault == "folder":
        (home / "history").mkdir()
    elif fault == "full":
        (home / "history").symlink_to("/dev/full")
    with Terminal("chat", tiny, *SHORT) as terminal:
        assert all("12 tokens" in terminal.enter(line) for line in ("One", "Two", "\x1b[A"))
        leave(terminal)
        assert terminal.text.count("This chat is not being saved") == 1
        assert "Traceback" not in terminal.raw and "error" not in terminal.text


def test_a_chat_whose_model_is_gone_fetches_nothing_and_takes_another(tiny, tmp_path, hub):
    model = shutil.copy(tiny, tmp_path / "gone.gguf")
    run_json("chat", model, "Hi", *SHORT, "--save")
    os.remove(model)  # noqa: PTH107
    assert "not on this machine. Name a MODEL" in error_of("chat", "-c", "-p", "More")
    document = {"format": "localspec-chat", "version": 1, "model": "maker/huge", "messages": []}
    (tmp_path / "sent.json").write_text(json.dumps(document))
    assert "maker/huge" in error_of("chat", "--resume", tmp_path / "sent.json", "-p", "More")
    assert run_json("chat", tiny, "-c", "-p", "More")["text"] and hub.requests == 0
    assert latest_messages()[::2] == ["Hi", "More"]


def test_a_long_chat_goes_on_from_its_cache_with_the_same_reply(smollm2, home, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text(" ".join(f"Boat {n} is moored." for n in range(300)))
    flags = ("--temperature", 0, "--max-tokens", 12, "--threads", 1)
    with Terminal("chat", smollm2("135M", "Q4_0"), *flags, "--file", notes) as terminal:
        terminal.enter("What is moored?")
        terminal.child.ptyproc.fileobj.close()  # as when its window is closed
        terminal.child.wait()
    assert {mode(path) for path in home.glob("chat-caches/*/*")} == {0o600}
    with Terminal("chat", "--continue", "--threads", 1) as terminal:
        terminal.wait_for("Restored the cache of 2,")
        terminal.enter("And how many?")
        assert re.search(r"already cached +2,\d\d\d", terminal.enter("/stats"))
        restored = latest_messages()[-1]
        terminal.enter("/undo")
    shutil.rmtree(home / "chat-caches")
    reply = run_json("chat", "-c", "And how many?")
    assert reply["text"] == restored
    run_json("chats", "--delete", reply["chat"])
    assert not list(home.glob("chat-caches/*"))


def test_nothing_of_a_deleted_chat_stays_in_the_home_folder(tiny, home):
    with Terminal("chat", tiny, *SHORT) as terminal:
        for line in ("Keep this", "/clear", "/system A marmalade spy", "marmalade?", "/undo"):
            terminal.enter(line)
        terminal.enter("More marmalade")
        name = run_json("chats")["chats"][0]["name"]
        for folder in (home, home / "chats", home / "chats" / f"{name}.json.images"):
            place(folder / ".localspec-999999999-abc.tmp").write_text("marmalade")
        (home / "chats" / ".localspec-0123456789ab.tmp").write_text("marmalade")
        terminal.enter(f"/delete {name}")
        terminal.child.send("\x1b[A" * 9)
        terminal.wait_until(lambda: terminal.text.endswith("> Keep this"))
        assert "marmalade" not in terminal.raw.rpartition("Deleted")[2]
    assert not [it for it in home.rglob("*") if it.is_file() and b"marmalade" in it.read_bytes()]


def test_no_other_chat_is_opened_changed_or_deleted_on_a_guess(tiny, home):
    older = run_json("chat", tiny, "One", *SHORT, "--save", "--temperature", 150)["chat"]
    assert "name is empty" in error_of("chats", "--delete", "")
    assert f"Did you mean {older}?" in error_of("chats", "--delete", older[:4])
    habit = run("chat", tiny, "-c", 4096)
    assert habit.returncode == 2 and "--ctx" in habit.stderr and len(latest_messages()) == 2
    assert run_json("chat", "-c", "-p", 4096)["seed"] == 1  # Its settings came with it.

    latest = run_json("chat", tiny, "Two", *SHORT, "--save")["chat"]
    (path := home / "chats" / f"{latest}.json").write_bytes(path.read_bytes()[:50])
    assert f"latest chat, {latest}, cannot be opened" in error_of("chat", "-c", "More")
    assert f"{latest} cannot be opened" in run("chats").stderr
    assert run_json("chats", "--delete", latest)["deleted"] == [latest]


@posix_only
def test_json_names_no_chat_whose_reply_was_not_saved(endless):
    asked = ("chat", endless, "Hi", "--save", "--max-tokens", 2000, "--draft", "none", "--no-fit")
    assert run_json(*asked, preexec_fn=limited("FSIZE", 1000))["chat"] is None
    assert latest_messages()[0] == "Hi"
