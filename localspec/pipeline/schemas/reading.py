"""Questions about a JSON schema, which may be malformed in any way."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_MOST_HOPS = 8  # References may lead in a circle.


def target_of(reference: object, root: Schema) -> object:
    """Return None unless the reference leads to a place in `root`."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: object = root
    for key in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        key = key.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def resolved(schema: object, root: Schema) -> Schema:
    for _ in range(_MOST_HOPS):
        if not isinstance(schema, dict):
            break
        if "$ref" not in schema:
            return schema
        schema = target_of(schema["$ref"], root)
    return {}


def with_parts(schemas: Iterable[object], root: Schema) -> list[Schema]:
    """List these schemas, and then all that they refer to or combine, the nearest first."""
    found: dict[int, Schema] = {}
    waiting = deque(schemas)
    while waiting:
        if isinstance(schema := waiting.popleft(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting.append(target_of(schema.get("$ref"), root))
            for keyword in ("allOf", "anyOf", "oneOf"):
                waiting += list_at(schema, keyword)
    return list(found.values())


def list_at(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def properties_of(schema: Schema) -> list[tuple[str, object, bool]]:
    """List the name and schema of each that may be given, and whether it must."""
    properties, needed = schema.get("properties"), list_at(schema, "required")
    listed = properties.items() if isinstance(properties, dict) else ()
    return [(name, each, name in needed) for name, each in listed if each is not False]


def options_of(schema: Schema) -> list[object]:
    return list_at(schema, "anyOf" if schema.get("anyOf") else "oneOf")


def types_of(schema: object, root: Schema, *, depth: int = 3) -> set[str]:
    """Return the JSON types that a schema allows, or nothing if it does not say."""
    schema = resolved(schema, root)
    kind, options = schema.get("type"), options_of(schema)
    if kind is None and options and depth:
        return {each for option in options for each in types_of(option, root, depth=depth - 1)}
    if kind is None:
        return {each for choice in choices_of(schema) for each in kinds_of(choice)}
    return {each for each in (kind if isinstance(kind, list) else [kind]) if isinstance(each, str)}


def kinds_of(value: object) -> set[str]:
    kinds = {bool: "boolean", int: "integer number", float: "number", str: "string"}
    return set((kinds | {list: "array", dict: "object"}).get(type(value), "null").split())


def choices_of(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list_at(schema, "enum")
