"""JSON from users: one document or JSON Lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.errors import LocalspecError

MAX_NESTING = 100
TOO_DEEP = f"it is nested too deeply: the limit is {MAX_NESTING} levels"
# Joined files have byte-order marks and end-of-file bytes inside.
_VALUE_START = re.compile(r"[^\s\ufeff\x1a]")
_PUNCTUATION = re.compile(r"\s*[,:]?\s*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class JsonValue:
    """A record can say where its value stands in the file, which is worked out only if asked."""

    value: Any
    path: Path
    text: str
    start: int
    keys: tuple[str | int, ...] = ()

    def inside(self, key: str | int) -> "JsonValue":
        """A key may be in any letter case."""
        if isinstance(key, str):
            key = folded({name: name for name in self.value})[key]
        return JsonValue(self.value[key], self.path, self.text, self.start, (*self.keys, key))

    def items(self) -> list["JsonValue"]:
        return [self.inside(index) for index in range(len(self.value))]

    @property
    def place(self) -> str:
        at = self.start
        for key in self.keys:
            at = dict(_members(self.text, at))[key]
        line = self.text.count("\n", 0, at) + 1
        return f"{self.path}, line {line}"


def folded(value: Any) -> Any:
    """Put an object's own keys in lower case. Those inside it may be the user's data, and stay."""
    if not isinstance(value, dict):
        return value
    return {key.strip().lower(): each for key, each in value.items()}


def json_records(text: str, path: Path) -> Iterator[JsonValue]:
    """Yield each value at the top level."""
    position, fix = 0, "Correct the file, or check that it is the right one."
    while found := _VALUE_START.search(text, position):
        start, problem = found.start(), None
        try:
            value, position = _DECODER.raw_decode(text, start)
            problem = TOO_DEEP if is_too_deep(value) else None
        except json.JSONDecodeError as error:
            start, problem = error.pos, f"not JSON ({error.msg})"
        except RecursionError:
            problem = TOO_DEEP
        except ValueError:
            problem = "a number has thousands of digits"
        if problem:
            raise LocalspecError(f"{JsonValue(None, path, text, start).place}: {problem}.", fix)
        yield JsonValue(value, path, text, start)


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        lists = [each for each in level if isinstance(each, list)]
        lists += [list(each.values()) for each in level if isinstance(each, dict)]
        if not lists:
            return False
        level = [item for each in lists for item in each]
    return True


def _members(text: str, start: int) -> Iterator[tuple[str | int, int]]:
    def next_token(at: int) -> int:
        gap = _PUNCTUATION.match(text, at)
        assert gap is not None
        return gap.end()

    at, index = next_token(start + 1), 0
    while text[at] not in "]}":
        key: str | int = index
        if text[start] == "{":
            key, end = _DECODER.raw_decode(text, at)
            at = next_token(end)
        yield key, at
        at, index = next_token(_DECODER.raw_decode(text, at)[1]), index + 1
