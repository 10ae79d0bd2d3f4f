"""What the user has chosen for a chat's replies, by a flag or by /set. The rest is the model's."""

import re
import sys
from typing import Annotated, Self

import msgspec
from msgspec import Meta

from localspec.engine.request import Request
from localspec.errors import LocalspecError
from localspec.models.catalog.entries import SamplingAdvice
from localspec.models.gguf.model import GgufModel
from localspec.models.sampling import sampling_for
from localspec.pipeline.efforts import ReasoningLevel

DEFAULT = "default"
_NOT_SAMPLING = ("max_tokens", "stop", "reasoning")
_OTHER_NAMES = {"temp": "temperature", "num_predict": "max_tokens"}
_RANGES = {
    "temperature": "a number, from 0",
    **dict.fromkeys(("top_k", "repeat_last_n"), "a whole number, from 0"),
    **dict.fromkeys(("top_p", "min_p"), "a number from 0 to 1"),
    "repeat_penalty": "a number from 0.01 to 100",
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), "a number from -100 to 100"),
    "seed": "a whole number",
    "max_tokens": "a whole number, from 1",
    "stop": "one text or several",
    "reasoning": "on, off, or a level from minimal to max",
}
NAMES = tuple(_RANGES)


class Settings(SamplingAdvice, frozen=True):
    temperature: Annotated[float, Meta(ge=0, le=sys.float_info.max)] | None = None
    """The flag has no upper limit, and whatever it gave must be read back."""
    seed: int | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: tuple[str, ...] = ()
    reasoning: ReasoningLevel | None = None

    def request_for(self, model: GgufModel) -> Request:
        given = msgspec.structs.asdict(self)
        sampling = {name: given[name] for name in given.keys() - set(_NOT_SAMPLING)}
        return Request(
            sampling=sampling_for(model, sampling), max_tokens=self.max_tokens, stop=self.stop
        )

    def over(self, earlier: "Settings") -> Self:
        """Take what these leave open from earlier ones."""
        chosen = {
            name: getattr(earlier, name) for name in NAMES if getattr(self, name) in (None, ())
        }
        return msgspec.structs.replace(self, **chosen)

    def changed(self, name: str, words: list[str]) -> Self:
        """`words` are as the user typed them. The word "default" takes the choice back."""
        value = getattr(Settings(), name)
        if [word.lower() for word in words] != [DEFAULT]:
            typed = words if name == "stop" else _as_json_number(" ".join(words).lower())
            try:
                value = getattr(msgspec.convert({name: typed}, Settings, strict=False), name)
            except msgspec.ValidationError:
                value = None
            if value is None:
                cause = f'"{" ".join(words)}" is no value for {name}.'
                raise LocalspecError(cause, f"Give {_RANGES[name]}, or {DEFAULT}.")
        return msgspec.structs.replace(self, **{name: value})


def setting_name(typed: str) -> str:
    name = typed.lower().lstrip("-").replace("-", "_")
    if (name := _OTHER_NAMES.get(name, name)) not in NAMES:
        raise LocalspecError(f"{typed} is not a setting.", f"There are {', '.join(NAMES)} and ctx.")
    return name


def _as_json_number(text: str) -> str:
    """People write .5 and 0,5."""
    return re.sub(r"^(-?)\.", r"\g<1>0.", re.sub(r"^(-?\d*),(\d\d?)$", r"\1.\2", text))
