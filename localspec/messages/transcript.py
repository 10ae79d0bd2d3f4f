"""A conversation as Markdown, for people to read."""

import html
import re
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote

from localspec.errors import LocalspecError
from localspec.messages.conversation import Conversation, Message, Role, Turn
from localspec.messages.image_files import file_name, image_folder, with_images
from localspec.messages.saved_chat import saving_to
from localspec.store.files import name_for, replacing

SUFFIXES = (".md", ".markdown")
_SIGNATURE = "<!-- A chat saved by localspec. /save may write it again. -->"
_ROLES: dict[str, Role] = {"System": "system", "You": "user", "Assistant": "assistant"}
_FIRST_MARK = re.compile(r"\s*<!--.*-->\s+# .*\s+(<!-- [0-9a-f]{8} -->)\n")
_HEADING = re.compile(rf"##\s+({'|'.join(_ROLES)})")
_NO_ANSWER = "*No answer.*"
_ADDED = re.compile(
    r"\A\s*(<details><summary>Reasoning</summary>.*?</details>|(!\[An image\]\(\S*\)\s*)*)"
    r"(\s*\*No answer\.\*\s*\Z)?",
    re.DOTALL,
)


def save_transcript(conversation: Conversation, model: str, path: Path) -> None:
    with saving_to(path):
        if path.exists() and not _may_overwrite(path):
            cause = f"{path} exists, and localspec did not write it."
            raise LocalspecError(cause, "Choose another name.")
        with with_images(path, conversation), replacing(path, private=True) as scratch:
            scratch.write_text(transcript(conversation, model, path), "utf-8", "replace")


def transcript(conversation: Conversation, model: str, path: Path) -> str:
    """If a text has headings like ours, a mark that no text holds stands above each of ours."""
    sections = [("System", [conversation.system])] if conversation.system else []
    sections += (section for turn in conversation.turns for section in _sections(turn, path))
    is_plain = not any(_HEADING.search(text) for _, texts in sections for text in texts)
    mark = "" if is_plain else f"<!-- {name_for(ascii(sections), 8)} -->\n"
    parts = [_SIGNATURE, f"# A chat with {model}"]
    for title, (*above, text) in sections:
        parts += [f"{mark}## {title}", *above, _with_code_closed(text)]
    return "\n\n".join(parts) + "\n"


def is_transcript(text: str) -> bool:
    return text.lstrip()[: len(_SIGNATURE)].split() == _SIGNATURE.split()


def transcript_messages(text: str) -> list[Message]:
    """Read one back, without its images and reasoning."""
    if first := _FIRST_MARK.match(text):
        _, *parts = re.split(rf"(?m)^{first[1]}\n## ({'|'.join(_ROLES)}) *$", text)
    else:
        parts = _unmarked_parts(text)
    return [
        Message(_ROLES[title], _ADDED.sub("", body, count=1))
        for title, body in zip(parts[::2], parts[1::2], strict=True)
    ]


def _unmarked_parts(text: str) -> list[str]:
    """A heading in a block of code, or out of its turn, is text."""
    from markdown_it import MarkdownIt

    lines, tokens = text.split("\n"), MarkdownIt().disable("html_block").parse(text)
    starts, expected = list[tuple[str, int]](), ["System", "You"]
    for heading, title in pairwise(tokens):
        is_ours = heading.markup == "##" and not heading.level and title.content in expected
        if is_ours and heading.map:
            starts.append((title.content, heading.map[0]))
            expected = ["Assistant" if title.content == "You" else "You"]
    spans = zip(starts, [*(line for _, line in starts[1:]), len(lines)], strict=False)
    return [part for (title, at), end in spans for part in (title, "\n".join(lines[at + 1 : end]))]


def _sections(turn: Turn, path: Path) -> list[tuple[str, list[str]]]:
    folder, thought = quote(image_folder(path).name), []
    images = [f"![An image]({folder}/{file_name(image)})" for image in turn.images]
    if turn.reasoning:
        reasoning = html.escape(turn.reasoning.strip(), quote=False)
        thought.append(f"<details><summary>Reasoning</summary>\n\n{reasoning}\n\n</details>")
    return [("You", [*images, turn.question]), ("Assistant", [*thought, turn.answer or _NO_ANSWER])]


def _with_code_closed(text: str) -> str:
    """A reply that was cut off in a block of code would swallow all that follows it."""
    from markdown_it import MarkdownIt

    *_, last = [None, *MarkdownIt().parse(f"{text}\n\nend")]
    return f"{text}\n{last.markup}" if last and last.type == "fence" else text


def _may_overwrite(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) in (b"", _SIGNATURE.encode())
