import io

import numpy as np
import pytest
from PIL import Image as Pillow

from localspec.chat.attachments import mentioned_paths, read_attachments, turn_of
from localspec.chat.typed_text import as_pasted, is_open_block, message_text
from localspec.errors import LocalspecError, PromptTooLongError
from localspec.messages.images import Image
from localspec.pipeline.length import check_size, end_of, start_of
from testkit.models.vision import encoded, picture
from testkit.pairs import Notices


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, context=8192, reporter=None):
    return read_attachments(name, context, reporter or Notices())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_is_fenced_with_its_name_and_cannot_close_the_fence(tmp_path, encoding):
    (tmp_path / "a.MD").write_bytes("café\r\n```\r\ncode\r\n```\r\n".encode(encoding))
    turn = turn_of("Why?", read("a.MD") * 2)
    assert turn.question == "a.MD:\n````md\ncafé\n```\ncode\n```\n````\n\nWhy?"
    assert (turn.files, turn.own_words) == (("a.MD",), "Why?")


def test_a_folder_gives_its_text_and_names_what_it_leaves_out(tmp_path):
    (tmp_path / "src/node_modules").mkdir(parents=True)
    for name, data in {
        "b.py": b"b",
        "a.py": b"a",
        ".env": b"key",
        ".gitignore": b"*.log",
        "debug.log": b"x",
        "node_modules/x.js": b"x",
        "c.o": b"\0\1",
    }.items():
        (tmp_path / "src" / name).write_bytes(data)
    assert read("src/", reporter=(notices := Notices())) == [("src/a.py", "a"), ("src/b.py", "b")]
    assert "not text: src/c.o" in notices.text and ".gitignore: src/debug.log" in notices.text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x7fELF\2\1\1\0\0", "is a binary file"),
        (b"%PDF-1.7\n1 0 obj\n", "is a binary file"),
        (b"\0" * 30 * 2**20, "is a binary file"),
        ("a\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        (b"word " * 10**5, "more text than fits in a context of 8,192"),
        (b"x" * 30 * 2**20, "more text than fits"),
        (picture(size=(400, 400))[:300], "is damaged"),
        (picture() + b"\0" * 21 * 2**20, "is over 20 MiB"),
        (encoded(Pillow.new("1", (9000, 9000))), "over 64 million pixels"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_attached_is_named_with_the_reason(tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(LocalspecError, match=message):
        read("file")


def test_only_a_typed_mention_of_a_file_that_exists_names_it(tmp_path):
    for name in ("a.py", "my notes.txt", "home"):
        (tmp_path / name).write_text("text")
    typed = r'See @a.py, (@"my notes.txt") @my\ notes.txt? me@home @property @b.py'
    notices = Notices()
    assert mentioned_paths(typed, notices) == ["a.py", "my notes.txt", "my notes.txt"]
    assert notices.text.strip() == "There is no file b.py, so that stays text."
    assert mentioned_paths(as_pasted(typed), notices) == []
    assert message_text(as_pasted(typed)) == typed


def test_a_path_may_be_pasted_after_a_typed_mark(tmp_path):
    (path := tmp_path / "me@home.txt").write_text("text")
    assert mentioned_paths(f"@{as_pasted(str(path))}", Notices()) == [str(path)]


def test_pasted_quotes_neither_open_nor_close_a_block():
    code = '"""A docstring."""\nx = """'
    assert not is_open_block(as_pasted(code)) and is_open_block('"""\n' + as_pasted(code))
    assert message_text(f'"""\n{as_pasted(code)}\n"""') == code
    assert is_open_block('"""') and is_open_block('/system """Be') and not is_open_block('a """')


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_every_format_gives_the_same_picture(kind):
    pixels, expected = (Image.read(picture(kind=each), "x").pixels() for each in (kind, "PNG"))
    assert np.abs(pixels.astype(int) - expected).mean() < 12


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "PNG", "TIFF"])
def test_a_photo_that_a_phone_stored_sideways_is_upright(kind):
    upright, exif = Pillow.open(io.BytesIO(picture())), Pillow.Exif()
    exif[0x0112] = 6
    image = Image.read(encoded(upright.rotate(90, expand=True), kind, exif=exif), "x")
    assert image.size == (96, 64) and np.abs(image.pixels().astype(int) - upright).mean() < 12


@pytest.mark.parametrize(
    ("mode", "value", "kind", "grey"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", 255),
        ("I;16", 0x8080, "PNG", 128),
        ("CMYK", (0, 0, 0, 255), "JPEG", 0),
        ("1", 1, "PNG", 255),
    ],
)
def test_other_modes_keep_their_brightness(mode, value, kind, grey):
    pixels = Image.read(encoded(Pillow.new(mode, (64, 64), value), kind), "x").pixels()
    assert np.abs(pixels.astype(int) - grey).max() <= 2


@pytest.mark.parametrize(
    ("size", "given"), [((1, 1), (64, 64)), ((5000, 2), (2048, 256)), ((3000, 4000), (1536, 2048))]
)
def test_a_size_that_an_encoder_would_refuse_is_scaled_or_padded(size, given):
    image = Image.read(picture(size=size, kind="JPEG"), "x")
    assert image.size == given and image.pixels().shape == (*given[::-1], 3)


def test_sizes_refuse_only_what_no_tokenizer_could_fit():
    check_size([" " * 16 + "return x\n"] * 8192, 16384)
    for text in ("a " * 40_000, "字" * 200_000):
        with pytest.raises(PromptTooLongError, match="about"):
            check_size([text], 16384)
    words = " ".join(map(str, range(1000)))
    assert start_of(words, 2) == "0 1 2 3 " and end_of(words, 2) == " 996 997 998 999"
    assert start_of(words, 500) == words


def test_files_that_are_not_text_count_towards_a_folders_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("localspec.chat.attachments._MOST_FILES", 3)
    (tmp_path / "a.txt").write_text("Text")
    for number in range(3):
        (tmp_path / f"{number}.bin").write_bytes(b"\0\1\2")
    with pytest.raises(LocalspecError, match="holds more text than fits"):
        read_attachments(str(tmp_path), 4096, Notices())
