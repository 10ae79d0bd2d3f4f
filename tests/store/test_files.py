import os

import pytest

from localspec.errors import LocalspecError
from localspec.store.files import replacing
from localspec.store.text import decode_text


def test_an_interrupted_write_leaves_the_old_file_and_no_scratch(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(encoding, newline):
    assert decode_text(f"café{newline}two 🦊".encode(encoding), "x") == "café\ntwo 🦊"


@pytest.mark.parametrize(
    ("data", "message"), [("a\ncafé".encode("cp1252"), "line 2"), (b"GGUF\x03\0\0\0", "binary")]
)
def test_what_is_not_text_is_refused(data, message):
    with pytest.raises(LocalspecError, match=message):
        decode_text(data, "x")


def test_scratch_that_a_killed_writer_left_long_ago_is_cleared(tmp_path):
    killed, running = replacing(tmp_path / "a"), replacing(tmp_path / "b")
    for writer in (running, killed):
        (scratch := writer.__enter__()).touch()
    for old in (scratch, users := tmp_path / ".notes.tmp"):
        old.touch()
        os.utime(old, (0, 0))
    with replacing(tmp_path / "c") as new:
        new.touch()
    running.__exit__(None, None, None)
    assert sorted(file.name for file in tmp_path.iterdir()) == [users.name, "b", "c"]
