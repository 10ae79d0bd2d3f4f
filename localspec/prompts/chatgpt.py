"""ChatGPT's export, in which a conversation is a tree of messages, and the archive around it."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from localspec.errors import LocalspecError
from localspec.messages.conversation import Message
from localspec.store.records import folded
from localspec.store.text import decode_text

MAX_EXPORT_BYTES = 512 * 2**20
CONVERSATIONS = re.compile(r"conversations(-\d+)?\.json", re.IGNORECASE)


def shown_messages(conversation: dict[str, Any]) -> list[Message]:
    """Follow the branch that was last shown, past edited questions and replies that were redone."""
    nodes = {key: folded(it) for key, it in conversation["mapping"].items() if isinstance(it, dict)}
    messages, at = list[Message](), conversation.get("current_node") or next(reversed(nodes), "")
    while node := nodes.pop(str(at), None):  # Taking each node out ends a cycle.
        match folded(node.get("message")):
            case {"metadata": {"is_visually_hidden_from_conversation": True}}:
                pass
            case {"recipient": str(tool)} if tool != "all":
                pass
            case {"author": {"role": str(role)}, "content": {"parts": list(parts)}}:
                text = "\n".join(filter(None, map(_text_of, parts)))
                for spoken in ("user", "assistant"):
                    if role.strip().lower() == spoken and text.strip():
                        messages.append(Message(spoken, text))
        at = node.get("parent")
    return messages[::-1]


def _text_of(part: object) -> str:
    match part:
        case str(text) | {"text": str(text)}:  # The latter is a transcript of speech.
            return text
    return ""


def is_export(folder: Path) -> bool:
    """Its other files hold the account's address, and all the conversations again as a page."""
    return any((folder / name).is_file() for name in ("user.json", "chat.html")) and any(
        CONVERSATIONS.fullmatch(path.name) for path in folder.iterdir()
    )


def archived_conversations(file: IO[bytes], path: Path) -> Iterator[tuple[Path, str]]:
    try:
        with zipfile.ZipFile(file) as archive:
            names = sorted(archive.namelist())
            wanted = [name for name in names if CONVERSATIONS.fullmatch(PurePosixPath(name).name)]
            if not wanted:
                raise _other_archive(path, names)
            if sum(archive.getinfo(name).file_size for name in wanted) > MAX_EXPORT_BYTES:
                raise LocalspecError(
                    f"The conversations in {path} take over {MAX_EXPORT_BYTES // 2**20} MiB.",
                    "Unpack it, and give some of its files.",
                )
            for name in wanted:
                inside = Path(f"{path}/{name}")
                yield inside, decode_text(archive.read(name), str(inside), MAX_EXPORT_BYTES)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        cause = f"{path} is a damaged or encrypted archive."
        raise LocalspecError(cause, "Download it again, or unpack it.") from error


def _other_archive(path: Path, names: list[str]) -> LocalspecError:
    if "xl/workbook.xml" in names or path.suffix.lower() in (".ods", ".numbers"):
        return LocalspecError(f"{path} is a workbook.", "Save its sheet as CSV, in UTF-8.")
    cause = f"{path} is an archive without ChatGPT's conversations.json."
    return LocalspecError(cause, "Unpack it, or export its text.")
