"""What a message holds, as text and images. Clients send their whole history again with each
request, so nothing in it is refused: anything else becomes a placeholder."""

import base64
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from localspec.errors import LocalspecError
from localspec.messages.conversation import Message, Role, ToolCall
from localspec.messages.images import LEFT_OUT, Image, NoImageError
from localspec.server.dialects.parsing import Json, load_json
from localspec.server.failures import ApiError
from localspec.server.observer import shown

_IMAGE_KINDS = ("image", "image_url", "input_image")
_NOUNS = {
    **dict.fromkeys(_IMAGE_KINDS, "an image without its data"),
    **dict.fromkeys(("document", "file", "input_file"), "a document"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "a recording"),
    **dict.fromkeys(("video", "video_url", "input_video"), "a video"),
}
_SHOWN_OF_ARGUMENTS = 200  # characters


class _Text(NamedTuple):
    text: str
    unread: str = ""
    image: Image | None = None


def message_of(role: Role, content: object, *, separator: str = "\n", call_id: str = "") -> Message:
    texts = list(_texts(content))
    unread = next((each.unread for each in texts if each.unread), "")
    text = separator.join(each.text for each in texts if each.text)
    images = tuple(each.image for each in texts if each.image)
    return Message(role, text, call_id=call_id, unread=unread, images=images)


def text_of(content: object) -> str:
    return message_of("user", content).without_images().content


def call_of(name: str | None, arguments: object, id_: str | None) -> ToolCall:
    """Arguments that are no JSON object are what a client has kept of a reply that was cut off."""
    read = arguments or {}
    try:
        read = load_json(read.strip() or "{}", "") if isinstance(read, str) else read
    except ApiError:
        read = None
    if not isinstance(read, dict):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        read = {"unreadable_arguments": text[:_SHOWN_OF_ARGUMENTS]}
    return ToolCall(name or "unnamed", read, id_ or "")


def _texts(content: object) -> Iterator[_Text]:
    match content:
        case None | {"type": "redacted_thinking"}:
            pass
        case str(text):
            yield _Text(text)
        case list(parts):
            for part in parts:
                yield from _texts(part)
        case dict({"type": str(kind)} as part):
            yield from _part(kind, part)
        case {"text": str(text), **others} if not others:
            yield _Text(text)
        case _:  # Some clients send a tool's result as it is.
            yield _Text(json.dumps(content, ensure_ascii=False))


def _part(kind: str, part: Json) -> Iterator[_Text]:
    match part:
        case {"text": str(text)} | {"refusal": str(text)} | {"thinking": str(text)}:
            yield _Text(text)
        case {"type": "tool_reference", "tool_name": str(name)}:
            yield _Text(f"(The tool {name} can now be called.)")
        case (
            {"source": {"type": "text", "data": inside}}
            | {"source": {"type": "content", "content": inside}}
            | {"content": inside}
        ):
            yield from _texts([part.get("title"), part.get("context"), inside])
        case {"image_url": str(data) | {"url": str(data)}} | {
            "source": {"data": str(data)} | {"url": str(data)}
        } if kind in _IMAGE_KINDS:
            yield _image(data)
        case _ if not kind.endswith("text"):
            noun = _NOUNS.get(kind, f"a part of the type `{shown(kind)}`")
            yield _Text(f"(Here was {noun}, which is left out.)", noun)


def _image(data: str) -> _Text:
    """Take base64, bare or in a data: URL. Any other address is never fetched or opened."""
    if re.match(r"(?!data:)[a-z]+:", data, re.IGNORECASE):
        return _Text(LEFT_OUT, "an image's address")
    try:
        image = Image.read(base64.b64decode(data.rpartition(",")[2]), "An image")
    except (ValueError, NoImageError):
        return _Text(LEFT_OUT, "an image in an unknown format")
    except LocalspecError:
        return _Text(LEFT_OUT, "an image that is damaged or too large")
    return _Text(image.mark, image=image)
