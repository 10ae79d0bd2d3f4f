"""The images of a saved chat, which lie in a folder beside it under the names of their hashes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.messages.conversation import Conversation
from localspec.messages.images import Image
from localspec.store.files import replacing

_NAME = re.compile(r"[0-9a-f]{32}\.[a-z]{3,4}")


def image_folder(chat: Path) -> Path:
    return chat.with_name(f"{chat.name}.images")


def file_name(image: Image) -> str:
    return image.digest + image.suffix


@contextmanager
def with_images(chat: Path, conversation: Conversation) -> Iterator[None]:
    """The block writes the chat. Its images are there before that, and old ones go after it."""
    images = {file_name(image): image for turn in conversation.turns for image in turn.images}
    for name, image in images.items():
        if not (path := image_folder(chat) / name).exists():
            with replacing(path, private=True) as scratch:
                scratch.write_bytes(image.data)
    yield
    with suppress(OSError):
        for path in list(image_folder(chat).iterdir()):
            if _NAME.fullmatch(path.name) and path.name not in images:
                path.unlink()
        image_folder(chat).rmdir()


def read_image(chat: Path, listed: object) -> Image | None:
    """A chat may come from anyone, so it can name no other file than one of these."""
    with suppress(OSError, LocalspecError):
        match listed:
            case {"name": str(name), "file": str(file)} if _NAME.fullmatch(file):
                return Image.read_file(image_folder(chat) / file, name)
    return None
