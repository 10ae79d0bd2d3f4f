"""The command line's limits, for callers in Python. Beyond some of them llama.cpp would abort."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from localspec.errors import LocalspecError
from localspec.runtime.layout import MAX_DRAFT_TOKENS

_Share = Annotated[float, Meta(ge=0, le=1)]
T = TypeVar("T")


class LoadingArguments(Struct):
    draft_tokens: Annotated[int, Meta(ge=0, le=MAX_DRAFT_TOKENS)] | None
    ctx: Annotated[int, Meta(ge=32)] | None
    kv_type: Literal["f16", "q8_0", "q4_0"] | None
    gpu_layers: Annotated[int, Meta(ge=-1, le=99_999)] | None
    threads: Annotated[int, Meta(ge=1, le=512)] | None


class SamplingArguments(Struct):
    temperature: Annotated[float, Meta(ge=0)]
    top_k: Annotated[int, Meta(ge=0)]
    top_p: _Share
    min_p: _Share
    seed: int | None


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str


class AskingArguments(Struct):
    prompt: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] | None
    stop: list[str]
    reasoning: Literal["on", "off", "low", "medium", "high"] | None


def checked(kind: type[T], **arguments: Any) -> T:
    try:
        return msgspec.convert(arguments, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        raise LocalspecError(f"`{place} is wrong: {problem}.", "See docs/python.md.") from None
