"""JSON from users: one document or JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from localspec.errors import LocalspecError

MAX_NESTING = 100
TOO_DEEP = f"it is nested too deeply: the limit is {MAX_NESTING} levels"
# Joined files have byte-order marks and end-of-file bytes inside.
_VALUE_START = re.compile(r"[^\s\ufeff\x1a]")
_DECODER = json.JSONDecoder()


class JsonRecord(NamedTuple):
    value: Any
    place: str
    """This names the file, and the line or the entry, for an error."""


def folded(value: Any) -> Any:
    """Put an object's own keys in lower case. Those inside it may be the user's data, and stay."""
    if not isinstance(value, dict):
        return value
    return {key.strip().lower(): each for key, each in value.items()}


def json_records(text: str, path: Path) -> Iterator[JsonRecord]:
    """Yield each value at the top level."""
    start, end, line = 0, 0, 1
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start, problem = found.start(), None
        try:
            value, end = _DECODER.raw_decode(text, start)
            problem = TOO_DEEP if is_too_deep(value) else None
        except json.JSONDecodeError as error:
            line, problem = error.lineno, f"not JSON ({error.msg})"
        except RecursionError:
            problem = TOO_DEEP
        except ValueError:
            problem = "a number has thousands of digits"
        if problem:
            fix = "Correct the file, or check that it is the right one."
            raise LocalspecError(f"{path}, line {line}: {problem}.", fix)
        yield JsonRecord(value, f"{path}, line {line}")


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        lists = [each for each in level if isinstance(each, list)]
        lists += [list(each.values()) for each in level if isinstance(each, dict)]
        if not lists:
            return False
        level = [item for each in lists for item in each]
    return True
