"""The flags that hold a reply to JSON."""

from pathlib import Path
from typing import Annotated, Any

import typer

from localspec.errors import LocalspecError
from localspec.store.home import user_path
from localspec.store.records import json_records
from localspec.store.text import read_text

SchemaFile = Annotated[
    str | None,
    typer.Option("--schema", metavar="FILE", help="Hold each answer to this JSON schema."),
]
ReplyFormat = Annotated[
    str | None,
    typer.Option("--format", metavar="json", help="Make each answer a JSON object."),
]

_SHAPING = ("type", "properties", "items", "enum", "const", "$ref", "allOf", "anyOf", "oneOf")


def read_schema(file: str | None, format_: str | None) -> dict[str, Any] | None:
    """Return a request's `schema`. As in Ollama, a format may be the text of a schema."""
    if file is not None and format_ is not None:
        raise LocalspecError("--schema and --format both give the answer's form.", "Give one.")
    if file is not None:
        return _schema_in(read_text(user_path(file)), Path(file))
    if format_ is None:
        return None
    if format_.lower() == "json":
        return {"type": "object"}
    if format_.lstrip().startswith("{"):
        return _schema_in(format_, Path("The format"))
    fix = "Give json, or give a schema's file to --schema."
    raise LocalspecError(f'"{format_}" is not a format.', fix)


def _schema_in(text: str, origin: Path) -> dict[str, Any]:
    """A schema that would fail, or hold the answer to nothing, is refused before a model loads."""
    from localspec.engine.sampling.grammar import objection_to
    from localspec.pipeline.schemas.enforceable import UnenforceableError, enforceable
    from localspec.pipeline.schemas.lark import json_rule

    records = [record.value for record in json_records(text, origin)]
    schema = _unwrapped(records[0]) if len(records) == 1 else None
    if not isinstance(schema, dict) or schema.keys().isdisjoint(_SHAPING):
        fix = 'Describe the answer, as in {"type": "object", "properties": {...}}.'
        raise LocalspecError(f"{origin} is not a JSON schema.", fix)
    try:
        rule = json_rule(enforceable(schema, strict=True, may_repeat=True))
        objection = objection_to(f"start: {rule}")
    except UnenforceableError as error:
        objection = f"it uses {error}"
    if objection:
        raise LocalspecError(f"{origin} cannot be enforced: {objection}.", "Simplify the schema.")
    return schema


def _unwrapped(value: object) -> object:
    """A schema may have been saved as OpenAI's `response_format`, or as a part of that."""
    match value:
        case {"json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)}:
            return schema
    return value
