"""The flags that hold a reply to JSON."""

import json
from typing import Annotated, Any

import typer

from localspec.errors import LocalspecError
from localspec.store.home import user_path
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
        return _schema_in(read_text(user_path(file)), file)
    if format_ is None:
        return None
    if format_.lower() == "json":
        return {"type": "object"}
    if format_.lstrip().startswith("{"):
        return _schema_in(format_, "The format")
    fix = "Give json, or give a schema's file to --schema."
    raise LocalspecError(f'"{format_}" is not a format.', fix)


def _schema_in(text: str, origin: str) -> dict[str, Any]:
    """A schema that would fail, or hold the answer to nothing, is refused before a model loads."""
    from localspec.engine.sampling.grammar import objection_to
    from localspec.pipeline.schemas.enforceable import UnenforceableError, enforceable
    from localspec.pipeline.schemas.lark import json_rule

    try:
        schema = _unwrapped(json.loads(text))
        if not isinstance(schema, dict) or schema.keys().isdisjoint(_SHAPING):
            fix = 'Describe the answer, as in {"type": "object", "properties": {...}}.'
            raise LocalspecError(f"{origin} is JSON, but not a JSON schema.", fix)
        rule = json_rule(enforceable(schema, strict=True, may_repeat=True))
        objection = objection_to(f"start: {rule}")
    except json.JSONDecodeError as error:
        cause = f"{origin}, line {error.lineno}: this is not JSON ({error.msg})."
        raise LocalspecError(cause, "Give a JSON schema.") from None
    except UnenforceableError as error:
        objection = f"it uses {error}"
    except RecursionError:
        objection = "it is nested too deeply"
    if objection:
        raise LocalspecError(f"{origin} cannot be enforced: {objection}.", "Simplify the schema.")
    return schema  # type: ignore[no-any-return]


def _unwrapped(value: object) -> Any:
    """A schema may have been saved as OpenAI's `response_format`, or as a part of that."""
    match value:
        case {"json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)}:
            return schema
    return value
