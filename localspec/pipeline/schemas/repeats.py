"""`uniqueItems`, which no grammar can enforce. Repeats are taken out of the finished answer."""

import json

from localspec.pipeline.schemas.reading import Schema, options_of, resolved


def forbids_repeats(schema: Schema) -> bool:
    return '"uniqueItems": true' in json.dumps(schema)


def without_repeats(schema: Schema, answer: str) -> str:
    try:
        value = json.loads(answer)
        cleaned = _cleaned(value, _applying([schema], schema), schema)
    except (ValueError, RecursionError):  # It was cut off.
        return answer
    return answer if cleaned == value else json.dumps(cleaned, ensure_ascii=False)


def _cleaned(value: object, schemas: list[Schema], root: Schema) -> object:
    if isinstance(value, dict):
        return {
            key: _cleaned(each, _applying([_member(s, key) for s in schemas], root), root)
            for key, each in value.items()
        }
    if not isinstance(value, list):
        return value
    inner = _applying([schema.get("items") for schema in schemas], root)
    items = [_cleaned(each, inner, root) for each in value]
    if any(schema.get("uniqueItems") is True for schema in schemas):
        return list({json.dumps(each, sort_keys=True): each for each in items}.values())
    return items


def _member(schema: Schema, key: str) -> object:
    listed, others = schema.get("properties"), schema.get("additionalProperties")
    return listed.get(key, others) if isinstance(listed, dict) else others


def _applying(schemas: list[object], root: Schema) -> list[Schema]:
    """Return these schemas, with all that they refer to or combine."""
    found: dict[int, Schema] = {}
    while schemas:
        if (schema := resolved(schemas.pop(), root)) and id(schema) not in found:
            found[id(schema)] = schema
            parts = schema.get("allOf")
            schemas += [*options_of(schema), *(parts if isinstance(parts, list) else ())]
    return list(found.values())
