"""Files, folders and images that the user attaches to a message."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from localspec.chat.typed_text import revealed
from localspec.errors import LocalspecError, PromptTooLongError, reading
from localspec.messages.conversation import Turn
from localspec.messages.images import MAX_IMAGE_BYTES, Image, NoImageError
from localspec.pipeline.length import check_size, most_bytes
from localspec.reporting import Reporter
from localspec.store.folders import FolderTexts
from localspec.store.home import user_path
from localspec.store.text import decode_text

_MOST_FILES = 2000  # A folder with more, such as the home folder, was named by mistake.
_MENTION = re.compile(r"""(?<![^\s(])@(?:"([^"\n]+)"|'([^'\n]+)'|((?:\\ |\S)+))""")
_PUNCTUATION = ".,;:!?)]}\"'"


class TextFile(NamedTuple):
    name: str
    text: str

    @property
    def fenced(self) -> str:
        """The fence is longer than any that the text holds."""
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", self.text))])
        suffix, title = Path(self.name).suffix[1:], " ".join(self.name.splitlines())
        opening = fence + suffix.lower() if suffix.isalnum() else fence
        return "\n".join((f"{title}:", opening, self.text.rstrip("\n"), fence))


Attachment = TextFile | Image


def turn_of(typed: str, attachments: Sequence[Attachment]) -> Turn:
    """The files come first, so that the instruction follows its material."""
    distinct = dict.fromkeys(attachments)
    files = [each for each in distinct if isinstance(each, TextFile)]
    return Turn(
        "\n\n".join(filter(None, [*(file.fenced for file in files), typed])),
        images=tuple(each for each in distinct if isinstance(each, Image)),
        files=tuple(file.name for file in files),
        typed=typed if files else None,
    )


def read_attachments(name: str, context: int, reporter: Reporter) -> list[Attachment]:
    """Read a file, or the text files in a folder. Stop as soon as they cannot fit."""
    path = user_path(name)
    try:
        if not os.path.isdir(path):  # noqa: PTH112
            return [_read_file(path, name, context)]
        files = _read_folder(path, name, context, reporter)
    except PromptTooLongError:
        raise too_large(name, context) from None
    if not files:
        raise LocalspecError(f"{name} holds no text files.", "Name an image by itself.")
    return [*files]


def too_large(name: str, context: int) -> LocalspecError:
    cause = f"{name} holds more text than fits in a context of {context:,} tokens."
    return LocalspecError(cause, "Give a part of it, or raise --ctx.")


def mentioned_paths(typed: str, reporter: Reporter) -> list[str]:
    """List each typed @path that exists. Any other @word, such as a decorator, is only text."""
    found = []
    for mention in _MENTION.finditer(typed):
        name = revealed(mention[1] or mention[2] or mention[3].replace("\\ ", " "))
        spellings = (name, name.rstrip(_PUNCTUATION))
        existing = (it for it in spellings if it and os.path.exists(user_path(it)))  # noqa: PTH110
        if path := next(existing, None):
            found.append(path)
        elif re.search(r"[/.]\w", name):
            reporter.notice(f"There is no file {spellings[1]}, so that stays text.")
    return found


def _read_file(path: Path, name: str, context: int) -> Attachment:
    with reading(path), path.open("rb") as file:
        data = file.read(MAX_IMAGE_BYTES + 1)
    if data.startswith(b"%PDF"):  # A PDF may well decode as text.
        return _as_image(data, name)
    may_be_binary = b"\0" in data[:4096]
    if len(data) > MAX_IMAGE_BYTES and not may_be_binary:  # The text was not read to its end.
        raise too_large(name, context)
    try:
        text = decode_text(data, name)
    except LocalspecError:
        if may_be_binary:
            return _as_image(data, name)
        raise  # The file is text, in an encoding that is not read.
    check_size([text], context)
    return TextFile(name, text)


def _as_image(data: bytes, name: str) -> Image:
    try:
        (image := Image.read(data, name)).pixels()
    except NoImageError:
        cause = f"{name} is a binary file, and neither text nor an image."
        raise LocalspecError(cause, "Export its text, and attach that.") from None
    return image


def _read_folder(top: Path, name: str, context: int, reporter: Reporter) -> list[TextFile]:
    files, room, texts = list[TextFile](), most_bytes(context), FolderTexts(top)
    for count, (path, text) in enumerate(texts):
        if text:
            files.append(TextFile((Path(name) / path.relative_to(top)).as_posix(), text))
            room -= len(text)
        if room < 0 or count >= _MOST_FILES:
            raise too_large(name, context)
    check_size((file.text for file in files), context)
    texts.report(reporter)
    return files
