"""No abort, no traceback and no escape sequence, whatever the files and the streams are."""

import math
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from localspec.cli.running import command
from localspec.errors import LocalspecError
from localspec.models.generated.tokenizer import TOKENS, byte_tokens
from localspec.models.gguf.header import read_header
from localspec.models.hub.download import download
from localspec.models.hub.repository import HubFile
from localspec.reporting import Reporter
from testkit.clients.commands import PROGRAM, Terminal, error_of, linux_only, run, run_json
from testkit.models.tiny import edited, write_tiny_model
from testkit.surroundings.other_programs import empty_user_folder

ASK = ("-p", "Hi", "--max-tokens", 12, "--seed", 1)
HOSTILE = "\x1b]0;owned\x07\x1b[5m[/b][link=x]"


def test_a_file_that_aborts_llama_cpp_is_an_error_even_without_the_fit_check(aborting):
    assert "llama.cpp crashes on aborting" in error_of("chat", aborting, *ASK, "--no-fit")


@linux_only
@pytest.mark.parametrize(
    ("death", "said"),
    [
        ("SIGILL", "instructions that this processor lacks"),
        ("SIGKILL", "when the memory runs out"),
        ("SIGSEGV", "This build of llama.cpp runs no model here"),
    ],
)
def test_a_crash_on_every_model_is_not_put_down_to_the_file(tiny, sitecustomize, death, said):
    sitecustomize.write_text(
        "import llama_cpp, signal\n"
        f"llama_cpp.llama_init_from_model = lambda *_: signal.raise_signal(signal.{death})"
    )
    error = error_of("chat", tiny, *ASK)
    assert said in error and "file" not in error


def test_a_native_call_that_hangs_ends_its_process_with_a_reason():
    code = """
import time
from localspec.runtime.dry_run import deadline
with deadline(0.2, "too early"): pass
with deadline(0.5, "stuck"): time.sleep(60)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "stuck\n")


def test_a_tokenizer_that_would_abort_is_found_beforehand(tiny, tmp_path):
    content = tiny.read_bytes().replace(b"\4\0\0\0\0\0\0\0gpt2", b"\5\0\0\0\0\0\0\0llama")
    content = content.replace(b"\6\0\0\0\0\0\0\0smollm", b"\5\0\0\0\0\0\0\0llama")
    (tmp_path / "m.gguf").write_bytes(content)  # SentencePiece, without its byte tokens
    assert "llama.cpp crashes on m" in error_of("chat", tmp_path / "m.gguf", *ASK)


def test_verbose_adds_the_log_and_the_traceback(tmp_path):
    model = write_tiny_model(tmp_path / "m.gguf", architecture="x\x1b")
    result = run("chat", model, *ASK, "--verbose")
    assert "llama_model_loader" in result.stderr and "Traceback" in result.stderr
    assert "unknown model architecture" in result.stderr.splitlines()[-1]
    assert result.returncode == 1 and "\x1b" not in result.stderr


def test_a_drafter_that_cannot_load_or_overflows_leaves_the_plain_reply(tiny, aborting, tmp_path):
    plain = run_json("chat", tiny, *ASK, "--draft", "none")["text"]
    result = run("chat", tiny, *ASK, "--draft", aborting)
    assert result.stdout.strip() == plain
    assert "Going on without the draft aborting. llama.cpp crashes" in result.stderr

    gains = struct.pack("<f", 1) * 8, struct.pack("<f", math.nan) * 8
    overflowing = edited(tiny, tmp_path / "nan.gguf", *gains)
    reply = run_json("chat", tiny, *ASK, "--draft", overflowing, "--draft-tokens", 2)
    assert reply["text"] == plain and reply["drafted"] > reply["accepted"]


def test_odd_paths_work(tmp_path, monkeypatch):
    (folder := tmp_path / "My [old] modèles 東").mkdir()
    first = write_tiny_model(folder / "a [b]'s.gguf", shard_tensors=5)
    for shard in list(folder.iterdir()):
        shard.rename(shard.with_suffix(".GGUF"))
    empty_user_folder(tmp_path, monkeypatch)
    monkeypatch.setenv("LOCALSPEC_HOME", f"~/{folder.name}/home")
    last = f"~/{folder.name}/{first.stem.replace('00001', '00003')}.GGUF"
    reply = run_json("chat", last, "--draft", last, "--draft-tokens", 2, *ASK)
    assert reply["accepted"] == reply["drafted"] > 0
    assert (folder / "home" / "last-pair.json").exists()


def test_a_models_words_and_a_repositorys_names_are_only_shown(hub, tmp_path):
    spelled = "".join(byte_tokens()[byte] for byte in HOSTILE.encode())
    path = write_tiny_model(tmp_path / "m.gguf", tokens=[*TOKENS[:-1], spelled])
    header, content = read_header(path), bytearray(path.read_bytes())
    output = next(tensor for tensor in header.tensors if tensor.name == "output.weight")
    start, row = header.data_start + output.offset, 4 * output.shape[1]
    favourite = start + row * TOKENS.index("e")
    content[start + output.size - row : start + output.size] = content[favourite : favourite + row]
    name = f"{HOSTILE.replace('/', '')}.gguf"
    hub.repos["maker/m"] = {name: bytes(content), f"mtp-{name}": b"<html>"}
    commands = [("pull", "maker/m:Q2_K"), ("pull", "maker/m"), ("list",), ("fit", "maker/m")]
    commands += [("drafts", "maker/m"), ("chat", "maker/m", *ASK, "--max-tokens", 600)]
    for arguments in commands:
        with Terminal(*arguments, columns=200) as terminal:
            assert terminal.exit_status() == int("maker/m:Q2_K" in arguments)
        assert "\x1b]" not in terminal.raw and "\x1b[5m" not in terminal.raw
        assert "[link=x]" in terminal.text and "unexpectedly" not in terminal.text
    assert "[/b]" in terminal.text


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("arguments", [["list"], ["list", "--json"], ["fit", "--vram", "8"]])
def test_a_closed_pipe_ends_quietly(closed_pipe, arguments):
    result = subprocess.run([*PROGRAM, *arguments], stdout=closed_pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_reply_goes_on_when_nobody_reads_the_progress(tiny, closed_pipe):
    arguments = [*PROGRAM, "chat", tiny, *map(str, ASK)]
    reply = subprocess.check_output(arguments, stdin=subprocess.DEVNULL, stderr=closed_pipe)
    assert len(reply.strip()) >= 12


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (KeyError("k"), "failed unexpectedly (KeyError: 'k'). Please report it"),
        (MemoryError(), "The memory ran out."),
        (OSError(28, "No space left on device"), "Free some space"),
    ],
)
def test_any_failure_is_one_line(capsys, error, message):
    with pytest.raises(typer.Exit) as ending, command():
        raise error
    (line,) = capsys.readouterr().err.splitlines()
    assert ending.value.exit_code == 1 and message in line


@linux_only
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [["list"], ["list", "--json"]])
def test_a_full_standard_output_is_not_blamed_on_the_cache(arguments, unbuffered):
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(
            [*PROGRAM, *arguments], stdout=full, stderr=subprocess.PIPE, text=True, env=environment
        )
    assert result.returncode == 1 and "No space left" in result.stderr
    assert "output" in result.stderr and "HOME" not in result.stderr


def test_a_full_disk_under_the_cache_names_the_variable_that_moves_it(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("localspec.models.hub.download._fetch_blob", full)
    file = HubFile("a/b", "main", "m.gguf", 1, tmp_path / "m.gguf", tmp_path / "a/blobs/m")
    with pytest.raises(LocalspecError, match="move HF_HOME"):
        download(file, Reporter())
