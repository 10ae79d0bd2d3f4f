"""Text from users, however it was saved."""

import json
from pathlib import Path

from localspec.errors import LocalspecError, reading

MAX_TEXT_BYTES = 64 * 2**20


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES) -> str:
    with reading(path), path.open("rb") as file:
        data = file.read(most_bytes + 1)
    return decode_text(data, str(path), most_bytes)


def decode_text(data: bytes, origin: str, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with every kind of line ending as a newline."""
    if len(data) > most_bytes:
        raise LocalspecError(
            f"{origin} is larger than {most_bytes // 2**20} MiB, the limit for such text.",
            "Check that it is the right file.",
        )
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise LocalspecError(
            f"{origin}, line {line}: this is not UTF-8 or UTF-16 text.", "Save it as UTF-8."
        ) from error
    if "\0" in text or "\0" < text[:1] < "\t":  # No text begins with such a control character.
        raise LocalspecError(f"{origin} holds binary data.", "Give text, saved as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
