"""Text from users, however it was saved."""

import codecs
from pathlib import Path

from localspec.errors import LocalspecError

MAX_TEXT_BYTES = 64 * 2**20

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise LocalspecError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    return decode_text(data, str(path))


def decode_text(data: bytes, origin: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with every kind of line ending as a newline."""
    if len(data) > MAX_TEXT_BYTES:
        raise LocalspecError(
            f"{origin} is larger than {MAX_TEXT_BYTES // 2**20} MiB, the limit for text.",
            "Check that it is the right file.",
        )
    encoding = _detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise LocalspecError(
            f"{origin}, line {line}: this is not UTF-8 or UTF-16 text.", "Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise LocalspecError(f"{origin} holds binary data.", "Give text, saved as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # Unmarked UTF-16: the high byte of every ASCII character is zero.
    even, odd = data[0:4096:2], data[1:4096:2]
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 > odd.count(0):
        return "utf-16-be"
    return "utf-8"
