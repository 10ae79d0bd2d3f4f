"""`uniqueItems`, which no grammar can enforce. Repeats are taken out of the finished answer."""

import json

from localspec.pipeline.schemas.reading import Schema, with_parts


def forbids_repeats(schema: Schema) -> bool:
    return '"uniqueItems": true' in json.dumps(schema)


def without_repeats(schema: Schema, answer: str) -> str:
    try:
        value = json.loads(answer)
        cleaned = _cleaned(value, [schema], schema)
    except (ValueError, RecursionError):  # The answer was cut off.
        return answer
    return answer if cleaned == value else json.dumps(cleaned, ensure_ascii=False)


def _cleaned(value: object, given: list[object], root: Schema) -> object:
    if not isinstance(value, dict | list):
        return value
    schemas = with_parts(given, root)
    if isinstance(value, dict):
        return {
            key: _cleaned(each, [_member(it, key) for it in schemas], root)
            for key, each in value.items()
        }
    items = [_cleaned(each, [it.get("items") for it in schemas], root) for each in value]
    if any(schema.get("uniqueItems") is True for schema in schemas):
        return list({json.dumps(each, sort_keys=True): each for each in items}.values())
    return items


def _member(schema: Schema, key: str) -> object:
    listed, others = schema.get("properties"), schema.get("additionalProperties")
    return listed.get(key, others) if isinstance(listed, dict) else others
