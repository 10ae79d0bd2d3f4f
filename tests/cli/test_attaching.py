"""Files and images in the chat, through a pseudo-terminal."""

import json
import shutil

import pytest
from PIL import Image, ImageDraw, ImageFont

from testkit.clients.chats import PASTE, SHORT, latest_messages
from testkit.clients.commands import Terminal, error_of, run, run_json
from testkit.models.vision import picture, write_projector
from testkit.surroundings.other_programs import place


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    place(work / "my docs/tides.txt").write_text("High at six.")
    (work / "secret.py").write_text("key = 1")
    (work / "program").write_bytes(b"\x7fELF\0\0")
    (work / "long.txt").write_text("word " * 400)
    (work / "a.png").write_bytes(picture(1))
    return work


@pytest.fixture
def seeing(tiny, tmp_path):
    write_projector(place(tmp_path / "models/mmproj-F16.gguf"))
    return shutil.copy(tiny, tmp_path / "models/seeing.gguf")


def test_a_mention_is_completed_and_attached_like_a_file_of_the_command_or_the_flag(tiny):
    with Terminal("chat", tiny, *SHORT, "--file", "secret.py") as terminal:
        terminal.wait_for("Attached: secret.py")
        terminal.enter("One")
        for typed, completed in (("Read @my\t", r"Read @my\ docs/"), ("\t", "docs/tides.txt")):
            terminal.child.send(typed)
            terminal.wait_for(completed)
        terminal.child.send("\r")
        terminal.wait_for("Attached: my docs/tides.txt")
        assert "Attached: my docs/tides.txt (" in terminal.enter("/file my docs")
        assert "binary file" in terminal.enter("/file program")
        assert "more text than fits" in terminal.enter("And @long.txt")
        assert "cannot read images" in terminal.enter("And @a.png")
        terminal.enter("Three")
        terminal.enter("Four")
    tides = "my docs/tides.txt:\n```txt\nHigh at six.\n```\n\n"
    assert latest_messages()[::2] == [
        "secret.py:\n```py\nkey = 1\n```\n\nOne",
        tides + r"Read @my\ docs/tides.txt",
        tides + "Three",
        "Four",
    ]


def test_pasted_text_opens_no_file_even_when_it_is_recalled_or_comes_early(tiny):
    with Terminal("chat", tiny, *SHORT) as terminal:
        terminal.wait_until(lambda: "\x1b[?2004h" in terminal.raw)  # The model has yet to load.
        terminal.child.send(PASTE.format("Early @secret.py") + "\r")
        terminal.wait_for("12 tokens")
        assert "> See @secret.py" in terminal.enter(PASTE.format("See @secret.py"))
        for command in ("/file secret.py", "/load secret.py", "/model secret.py"):
            assert "Pasted text never" in terminal.enter(PASTE.format(command))
        terminal.enter(PASTE.format("/file secret.py\nand more"))
        terminal.enter(PASTE.format("Last @secret.py"))
    first = latest_messages()[::2]
    with Terminal("chat", tiny, *SHORT) as terminal:
        terminal.type_at_prompt("\x1b[A")
        terminal.wait_for("> Last @secret.py")
        terminal.child.send("\r")
        terminal.wait_for("12 tokens")
        assert "Attached: secret.py" in terminal.enter("/file " + PASTE.format("secret.py"))
    assert first == [
        "Early @secret.py",
        "See @secret.py",
        "/file secret.py\nand more",
        "Last @secret.py",
    ]
    assert latest_messages()[::2] == ["Last @secret.py"]


def test_neither_a_pipe_nor_an_argument_opens_a_file(tiny):
    piped = b"/file secret.py\n@secret.py"
    run_json("chat", tiny, *SHORT, "--save", "-p", "@secret.py", stdin=piped)
    assert latest_messages()[0] == "/file secret.py\n@secret.py\n\n@secret.py"


def test_what_cannot_fit_is_refused_before_any_model_is_fetched(hub, folder):
    text = b"word " * (63 * 2**20 // 5)
    (folder / "big.txt").write_bytes(text[: 2**20])
    assert "more text than fits in a context of 32,768" in error_of("chat", "qwen3-8b", stdin=text)
    assert "about 262,1" in error_of("chat", "qwen3-8b", "--ctx", 64000, stdin=text[: 2**20])
    assert "big.txt holds more text" in error_of("chat", "qwen3-8b", "Hi", "-f", "big.txt")
    assert "cannot read images" in error_of("chat", "qwen3-8b", "Hi", "-f", "a.png")
    assert hub.requests == 0


def test_an_image_is_read_kept_and_left_out_for_a_model_without_vision(seeing, tiny, folder, home):
    flags = ("--draft", tiny, "--draft-tokens", 2)
    with Terminal("chat", seeing, *SHORT, *flags, columns=130) as terminal:
        terminal.wait_for("context and vision")
        assert "% accepted" in terminal.enter("What is @a.png")
        terminal.enter("/save notes.md")
    (link,) = [line for line in (folder / "notes.md").read_text().splitlines() if "![" in line]
    assert (folder / link.partition("(")[2][:-1]).read_bytes() == picture(1)
    (folder / "a.png").unlink()
    with Terminal("chat", "--continue") as terminal:
        terminal.wait_for("> What is @a.png [a.png]")
        before = latest_messages()
        terminal.enter("/undo")
        assert not list(home.glob("chats/*"))
        (folder / "a.png").write_bytes(picture(1))
        terminal.enter("What is @a.png")
        assert latest_messages() == before
        assert "does not see the images" in terminal.enter(f"/model {tiny}")
        assert "12 tokens" in terminal.enter("And now?")
    (saved,) = home.glob("chats/*.json")
    assert json.loads(saved.read_text())["messages"][0]["images"][0]["name"] == "a.png"


def test_a_projector_is_fetched_when_the_first_image_needs_it_and_goes_with_its_model(
    seeing, tiny, hub, tmp_path
):
    projector = (tmp_path / "models/mmproj-F16.gguf").read_bytes()
    hub.repos["maker/eye"] = {
        "eye-Q4_K_M.gguf": tiny.read_bytes(),
        "mmproj-F32.gguf": b"x",
        "mmproj-F16.gguf": projector,
    }
    run_json("chat", "maker/eye", "Hi", *SHORT)
    assert [name for name, _ in hub.downloads] == ["eye-Q4_K_M.gguf"]
    with Terminal("chat", "maker/eye", *SHORT) as terminal:
        terminal.enter("Hi")
        assert "12 tokens" in terminal.enter("See @a.png")
    assert len(latest_messages()) == 4 and hub.downloads[-1][0] == "mmproj-F16.gguf"
    assert run_json("fit", "maker/eye")["plans"][0]["projector_bytes"] > len(projector) / 2
    assert run_json("rm", "maker/eye")["freed_bytes"] == len(projector) + tiny.stat().st_size
    run_json("pull", "maker/eye")
    assert len(list(tmp_path.glob("hf/**/*.gguf"))) == 2


def test_a_wrong_projector_costs_only_the_images(seeing, tmp_path):
    write_projector(tmp_path / "models/mmproj-F16.gguf", text_width=96)
    assert "mismatch" in error_of("chat", seeing, "Hi", "-f", "a.png")
    with Terminal("chat", seeing, *SHORT) as terminal:
        terminal.wait_for("Going on without images")
        assert "error: llama.cpp cannot load" in terminal.enter("See @a.png")
        assert "12 tokens" in terminal.enter("Hi")


def test_smolvlm_reads_a_word_and_drafting_does_not_change_its_reply(smollm2, folder):
    image = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(image).text((60, 60), "HARBOUR", "black", ImageFont.load_default(60))
    image.save(folder / "sign.jpg")
    model = "HuggingFaceTB/SmolVLM-256M-Instruct:Q8_0"
    asked = ("chat", model, "Describe the image.", "-f", "sign.jpg")
    flags = ("--temperature", 0, "--max-tokens", 40)
    plain = run(*asked, *flags, "--draft", "none")
    drafted = run_json(*asked, *flags, "--draft", smollm2("135M", "Q4_0"), "--draft-tokens", 3)
    assert "HARBOUR" in plain.stdout.upper(), plain.stderr
    assert drafted["text"].strip() == plain.stdout.strip() and drafted["accepted"] >= 5
