"""An object that lists properties takes no others, unless it says so. Else a model makes keys up.

An object may be described in parts, by `allOf`, `anyOf` and `$ref` beside its own keywords. Each
part then stays open, and the whole is closed to what none of them lists.
"""

from collections import Counter
from typing import Any

from localspec.pipeline.schemas.reading import Schema, list_at, with_parts

_OPENERS = ("patternProperties", "propertyNames", "additionalProperties", "unevaluatedProperties")


def parts_of(schema: Schema, root: Schema) -> list[Schema]:
    """List all schemas that describe the same value, or only this one if it has a single part."""
    inner = len(list_at(schema, "allOf")) + ("$ref" in schema)
    inner += sum(bool(list_at(schema, each)) for each in ("anyOf", "oneOf"))
    if inner + any(each in schema for each in ("properties", "required", "items")) < 2:
        return [schema]
    return with_parts([schema], root)


def shared_names(parts: list[Schema]) -> frozenset[str]:
    """Several parts describe each of these properties, so none may close it. "" is for items."""
    counts = Counter(name for part in parts for name in _names(part))
    counts[""] = sum("items" in part for part in parts)
    return frozenset(name for name, count in counts.items() if count > 1)


def closed(node: dict[str, Any], parts: list[Schema]) -> dict[str, Any]:
    """`node` is the translation of the first part. A name that is required counts as listed."""
    names = [name for part in parts for name in _names(part)]
    is_open = any(part.get(keyword, False) is not False for part in parts for keyword in _OPENERS)
    if not names or is_open or "additionalProperties" in node:
        return node
    names += (it for part in parts for it in list_at(part, "required") if isinstance(it, str))
    if isinstance(fewest := node.get("minProperties"), int) and fewest > len(set(names)):
        return node
    properties = {name: {} for name in names} | node.get("properties", {})
    return node | {"properties": properties, "additionalProperties": False}


def _names(schema: Schema) -> list[str]:
    return list(listed) if isinstance(listed := schema.get("properties"), dict) else []
