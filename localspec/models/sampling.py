"""How a model samples where nobody has said: as the catalog advises, or else as its file does."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from localspec.engine.sampling.params import Sampling
from localspec.models.catalog.entries import SamplingAdvice
from localspec.models.gguf.model import GgufModel
from localspec.models.resolve import catalog_entry

_KEYS = {  # under general.sampling
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


def sampling_for(model: GgufModel, given: Mapping[str, Any]) -> Sampling:
    """What is `given` takes precedence, unless it is None."""
    entry = catalog_entry(model.reference)
    listed = msgspec.to_builtins(entry.sampling) if entry else {}
    chosen = {name: value for name, value in given.items() if value is not None}
    return Sampling(**_advice_of_file(model) | listed | chosen)


def _advice_of_file(model: GgufModel) -> dict[str, Any]:
    """A value that makes no sense is passed over."""
    advice: dict[str, Any] = {}
    for name, key in _KEYS.items():
        value = model.header.metadata.get(f"general.sampling.{key}")
        if isinstance(value, float):  # It was stored with 32 bits.
            value = float(f"{value:.6g}")
        elif isinstance(value, int) and value == -1:
            value = {"top_k": 0, "repeat_last_n": 2**31}.get(name)  # no limit
        with suppress(msgspec.ValidationError):
            advice |= msgspec.to_builtins(msgspec.convert({name: value}, SamplingAdvice))
    return advice
