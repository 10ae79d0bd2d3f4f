"""The grammar of a reply that must be JSON, or a call, or whose calls must match their schemas."""

from collections.abc import Sequence

from localspec.chat import lark
from localspec.chat.reasoning import Preamble
from localspec.chat.request import ChatRequest
from localspec.chat.tools.base import Tool, ToolFormat

_BREAKS = r"/\n{1,2}/?"
_NOT_JSON = r"/\s*[^\s{](?s:.*)/"


def reply_grammar(chat_request: ChatRequest, format_: ToolFormat, preamble: Preamble) -> str | None:
    """Return None if the model is free to write anything."""
    tools = chat_request.callable_tools
    answer = None if chat_request.schema is None else lark.json_rule(chat_request.schema)
    if not (answer or chat_request.must_call or any(tool.strict for tool in tools)):
        return None
    rules = _call_rules(tools, format_, chat_request.parallel_calls) if tools else {}
    if not (answer or chat_request.must_call):
        if format_.only_at_start:
            free = f"{_NOT_JSON} | {lark.literal(format_.trigger)} calls"
        else:
            free = f"{lark.ANY_TEXT} | {lark.until(format_.trigger)} calls"
        return lark.grammar(f"{_reasoning(preamble) if preamble.is_open else ''} ({free})", **rules)
    options = [f"{lark.literal(format_.lead + format_.trigger)} calls"] if tools else []
    if answer and not chat_request.must_call:
        options.append(f"{_unless_empty(preamble.before_answer)} {answer}")
    return lark.grammar(f"{_reasoning(preamble)} ({' | '.join(options)})", **rules)


def _call_rules(tools: Sequence[Tool], format_: ToolFormat, parallel: bool) -> dict[str, str]:
    bodies = {f"tool_{number}": format_.body(tool) for number, tool in enumerate(tools)}
    more = ""
    if parallel and format_.separator is not None:
        more = f" ({lark.literal(format_.separator + format_.lead + format_.trigger)} call)*"
    return {"calls": f"call{more}", "call": " | ".join(bodies), **bodies}


def _reasoning(preamble: Preamble) -> str:
    if not preamble.closer:
        return ""
    rest = f"{lark.until(preamble.closer)} {_unless_empty(preamble.after_closer) or _BREAKS}"
    return rest if preamble.is_open else f"({lark.literal(preamble.opener)} {rest})?"


def _unless_empty(text: str) -> str:
    return lark.literal(text) if text else ""
