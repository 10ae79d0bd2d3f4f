"""How a model samples where nobody has said: as its preset advises, or else as its file does."""

from collections.abc import Mapping
from typing import Any

from localspec.engine.sampling.params import Sampling
from localspec.models.gguf.model import GgufModel
from localspec.models.presets import sensible_sampling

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
    listed = dict(model.preset.sampling)
    chosen = {name: value for name, value in given.items() if value is not None}
    return Sampling(**_advice_of_file(model) | listed | chosen)


def _advice_of_file(model: GgufModel) -> dict[str, Any]:
    stored = model.header.metadata
    values = {name: stored.get(f"general.sampling.{key}") for name, key in _KEYS.items()}
    rounded = {name: float(f"{it:.6g}") for name, it in values.items() if isinstance(it, float)}
    return sensible_sampling(values | rounded)  # They were stored with 32 bits.
