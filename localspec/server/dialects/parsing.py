"""The parts of a request that are alike in every dialect."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NoReturn, TypeVar

import msgspec
from msgspec import Meta

from localspec.chat.tools.base import Tool
from localspec.server.failures import invalid, unsupported
from localspec.store.records import MAX_NESTING, is_too_deep

T = TypeVar("T")
Json = dict[str, Any]
Count = Annotated[int, Meta(ge=0)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

MAX_STOPS, MAX_STOP_LENGTH = 64, 256
_TOOL_NAME = re.compile(r"[\w.:-]{1,128}")
_LEVELS = {"none": "off", "minimal": "low", "xhigh": "high", "max": "high"}


def convert(value: object, kind: type[T], place: str) -> T:
    """`place` is the path of `value` in the request."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, inside = str(error).partition(" - at ")
        place = f"{place}{inside.strip('`').partition('$')[2]}".lstrip(".")
        raise invalid(f"{problem}{f' at `{place}`' * bool(place)}.", place or None) from error
    except UnicodeError as error:
        raise invalid("A name or keyword in the request is not valid Unicode.") from error


def load_json(data: bytes | str, what: str) -> object:
    try:
        value = json.loads(data, parse_constant=_refuse_number, parse_float=_finite)
    except ValueError as error:
        raise invalid(f"{what} is not valid JSON: {error}.") from error
    except RecursionError:
        raise _too_deep(what) from None
    if is_too_deep(value):
        raise _too_deep(what)
    return value


def text_of(content: str | Sequence[Json] | None, place: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        kind, where = str(part.get("type", "text")), f"{place}[{index}]"
        if kind not in ("text", "input_text", "output_text", "reasoning_text", "refusal"):
            raise unsupported(where, "Send text only.", what=f"the `{kind}` part at `{where}`")
        texts.append(convert(part.get("text", part.get("refusal")), str, f"{where}.text"))
    return "\n".join(texts)


def read_arguments(text: str | Json, place: str) -> Json:
    arguments = load_json(text.strip() or "{}", f"`{place}`") if isinstance(text, str) else text
    if not isinstance(arguments, dict):
        raise invalid(f"`{place}` is not a JSON object.", place)
    return arguments


def read_stops(stop: str | Sequence[str], place: str) -> Sequence[str]:
    stops = [stop] if isinstance(stop, str) else stop
    if len(stops) > MAX_STOPS or any(len(each) > MAX_STOP_LENGTH for each in stops):
        limits = f"{MAX_STOPS} strings of {MAX_STOP_LENGTH} characters"
        raise invalid(f"`{place}` may hold up to {limits}.", place)
    return stops


def reasoning_level(effort: Effort | None) -> str | None:
    return _LEVELS.get(effort, effort) if effort else None


def tool_fields(tools: Sequence[Tool], mode: str, only: Sequence[str], parallel: bool) -> Json:
    """Return fields of a `ChatRequest`. `mode` is auto, none or required."""
    names = [tool.name for tool in tools]
    for name in names:
        if not _TOOL_NAME.fullmatch(name) or names.count(name) > 1:
            raise invalid(
                "Each of `tools` needs a name of its own, of letters, digits and _ . : -", "tools"
            )
    if missing := [name for name in only if name not in names]:
        raise invalid(f"`tool_choice` names {missing[0]}, which `tools` lacks.", "tool_choice")
    if mode == "required" and not tools:
        raise invalid("`tool_choice` asks for a call, but there are no `tools`.", "tool_choice")
    return {
        "tools": tools,
        "may_call": mode != "none",
        "must_call": mode == "required",
        "only_tools": only,
        "parallel_calls": parallel,
    }


def read_bias(bias: Mapping[str, float | bool]) -> dict[int, float]:
    """`false` bans a token."""
    if not all(re.fullmatch("[0-9]{1,9}", key) and abs(x) <= 100 for key, x in bias.items()):
        raise invalid("`logit_bias` maps token ids to numbers from -100 to 100.", "logit_bias")
    return {int(key): -math.inf if value is False else value for key, value in bias.items()}


def _finite(text: str) -> float:
    return value if math.isfinite(value := float(text)) else _refuse_number(text[:20])


def _refuse_number(name: str) -> NoReturn:
    raise ValueError(f"{name} is no finite number")


def _too_deep(what: str) -> Exception:
    return invalid(f"{what} is nested more than {MAX_NESTING} levels deep.")
