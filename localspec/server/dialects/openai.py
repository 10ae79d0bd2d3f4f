"""What OpenAI's APIs have in common. They nest the same fields at different depths."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from localspec.chat.conversation import Role
from localspec.chat.tools.base import Tool
from localspec.server.dialects.parsing import Json, convert, tool_fields
from localspec.server.failures import invalid, unsupported

Mode = Literal["auto", "none", "required"]
Speaker = Literal["system", "developer", "user", "assistant", "tool"]


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Allowed(Struct):
    tools: list[Json]
    mode: Mode = "auto"


def role_of(speaker: Speaker) -> Role:
    return "system" if speaker == "developer" else speaker


def read_tools(tools: Sequence[Json], choice: Mode | Json, parallel: bool) -> Json:
    read = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
    if isinstance(choice, str):
        return tool_fields(read, choice, (), parallel)
    if choice.get("type") != "allowed_tools":
        return tool_fields(read, "required", [_tool(choice, "tool_choice").name], False)
    allowed = convert(choice.get("allowed_tools", choice), _Allowed, "tool_choice")
    names = [_tool(tool, "tool_choice").name for tool in allowed.tools]
    return tool_fields(read, allowed.mode if names else "none", names, parallel)


def read_format(format_: Json | None, place: str) -> Json | None:
    match format_:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema" | "json_object",
            "schema": dict(schema),
        }:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise invalid(f"`{place}` must be text, json_object, or json_schema with a `schema`.", place)


def _tool(tool: Json, place: str) -> Tool:
    if (kind := tool.get("type", "function")) != "function":
        raise unsupported(
            place, "Offer function tools only.", what=f"the `{kind}` tool at `{place}`"
        )
    function = convert(tool.get("function", tool), _Function, place)
    description, parameters = function.description or "", function.parameters or {}
    return Tool(function.name, description, parameters, bool(function.strict))
