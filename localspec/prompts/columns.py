"""The fields of a prompt, which have the same names as columns and as keys of JSON."""

import functools
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from localspec.errors import LocalspecError
from localspec.messages.case import NO_CATEGORY, Case, NoPromptError, Provenance
from localspec.messages.conversation import Message
from localspec.pipeline.history.tidy import paragraphs
from localspec.sampling import SETTING_NAMES

PROMPT_NAMES = (
    *("prompt", "instruction", "question", "query", "user prompt", "prompt text", "user message"),
    *("prompts", "instructions", "questions", "queries"),
)
VAGUE_NAMES = ("text", "input", "message", "content")
"""A column or key of such a name holds the prompts if no other does."""
SYSTEM_NAMES, INPUT_NAMES = ("system", "system prompt", "system message"), ("input", "context")
READ_TOO = (*SYSTEM_NAMES, *INPUT_NAMES)
_ID_NAMES = ("custom id", "id", "question id", "prompt id", "task id", "conversation id")
OTHER_NAMES = ("id", "category", "output", "response", "answer", *READ_TOO)
KNOWN_NAMES = (*PROMPT_NAMES, *VAGUE_NAMES, *OTHER_NAMES)
# These would change a reply, but only the flags do that.
_UNREAD_NAMES = (
    *(name.replace("_", " ") for name in SETTING_NAMES if name != "reasoning"),
    *("max completion tokens", "max output tokens", "reasoning effort", "response format"),
    *("tools", "image", "images"),
)

Fields = Collection[tuple[str, object]]
"""These stand beside a prompt, under their normal names."""


class NoColumnError(LocalspecError):
    """A file does not show where its prompts are."""


class ChosenColumns:
    """These are --column and --header. A file takes the first of the columns that it has."""

    def __init__(self, given: Sequence[str] = (), has_header: bool | None = None) -> None:
        self.names, self.has_header = [normal(each) for each in given], has_header
        self.by_name = {name for name in self.names if not name.isdigit()}
        self.unused = dict(zip(self.names, given, strict=True))
        self.seen: list[str] = []

    def among(self, names: Sequence[str], *, by_number: bool = False) -> int | None:
        self.seen = self.seen or list(names)
        known = list(map(normal, names)) if self.names else []
        numbers = [str(at + 1) for at in range(len(known))] if by_number else []
        for name in self.names:
            if name in known or name in numbers:
                self.unused.pop(name, None)
                return (known if name in known else numbers).index(name)
        return None


@functools.lru_cache(maxsize=1024)
def normal(name: str) -> str:
    """Ignore letter case, a unit in brackets, and how the words are joined."""
    name = re.sub(r"(?<=\w)\s*\([^()]*\)\s*$", "", name.casefold())
    return " ".join(re.sub(r'[_\-:*#"]', " ", name).split()) or name.strip()


def category_of(fields: Fields) -> str:
    value = dict(fields).get("category")
    return " ".join(str("" if value is None else value).split()) or NO_CATEGORY


def system_of(fields: Fields) -> list[Message]:
    texts = (text for name, text in fields if name in SYSTEM_NAMES and isinstance(text, str))
    return [Message("system", text) for text in texts if text.strip()][:1]


def placed(case: Case, place: str, fields: Fields = ()) -> Case:
    """Note where the case came from, its id, and which of its fields are not read."""
    given = {name: value for name, value in fields if value not in (None, "", [], {})}
    ids = (it for name in _ID_NAMES if isinstance(it := given.get(name), str | int))
    unread = tuple(name.replace(" ", "_") for name in _UNREAD_NAMES if name in given)
    return replace(case, provenance=Provenance(place, next(ids, None), unread))


def with_inputs(prompt: str, fields: Fields) -> str:
    """An input or a context follows the prompt, as in Alpaca's form."""
    parts = [prompt]
    for value in (it for wanted in INPUT_NAMES for name, it in fields if name == wanted):
        for part in value if isinstance(value, list) else [value]:
            if part not in (None, {}):
                parts.append(
                    part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
                )
    return paragraphs(*map(str.strip, parts))


def case_of(prompt: str, fields: Fields, earlier: Sequence[Message] = ()) -> Case:
    if not prompt.strip():
        raise NoPromptError("an empty prompt")
    question = Message("user", with_inputs(prompt, fields))
    return Case.of([*system_of(fields), *earlier, question], category_of(fields))
