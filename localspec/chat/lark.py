"""Pieces of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

ANY_TEXT = r"/(?s:.*)/"
# With one way to lay JSON out, all its punctuation is forced, and no reply can pad it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_UNTIL = re.compile(r'"(?:[^"\\]|\\.)*"|\buntil_([0-9a-f]+)\b')  # but not inside a string


def literal(text: str) -> str:
    return json.dumps(text)


def json_rule(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """A `lenient` rule passes over the keywords that cannot be enforced."""
    options = _LAYOUT | {"lenient": lenient, "coerce_one_of": True}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def until(marker: str) -> str:
    return f"until_{marker.encode().hex()}"


def grammar(start: str, **rules: str) -> str:
    lines = [f"{name}: {rule}" for name, rule in {"start": start, **rules}.items()]
    markers = {found[1] for line in lines for found in _UNTIL.finditer(line) if found[1]}
    for marker in sorted(markers):
        lines.append(f"until_{marker}[lazy]: {ANY_TEXT} {literal(bytes.fromhex(marker).decode())}")
    return "\n".join(lines)
