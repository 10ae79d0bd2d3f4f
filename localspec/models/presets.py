"""What comes with a model's name: from its entry in `models.toml`, or from Ollama's Modelfile."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from localspec.config import LoadConfig
from localspec.models.catalog.entries import SamplingAdvice
from localspec.models.library.ollama import UNREADABLE, OllamaModel
from localspec.models.reference import named_file
from localspec.models.resolve import catalog_entry
from localspec.store.text import read_text


@dataclass(frozen=True)
class Preset:
    system: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    load: Mapping[str, Any] = field(default_factory=dict)


def preset_for(model: str) -> Preset:
    if (named := named_file(model)) and named.ollama:
        return _of_modelfile(named.ollama)
    if entry := catalog_entry(model):
        return Preset(entry.system or None, msgspec.to_builtins(entry.sampling), entry.load)
    return Preset()


def configured(model: str, config: LoadConfig) -> LoadConfig:
    """Add the model's own load settings, where no flag has set them."""
    own = preset_for(model).load
    flags = {name: own[name] for name in own.keys() - config.given}
    return config.with_flags(**flags) if flags else config


def sensible_sampling(values: Mapping[str, object]) -> dict[str, Any]:
    """Pass over what is no option of sampling, and a value that makes no sense."""
    advice: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, int) and value == -1:
            value = {"top_k": 0, "repeat_last_n": 2**31}.get(name)  # no limit
        with suppress(msgspec.ValidationError):
            advice |= msgspec.to_builtins(msgspec.convert({name: value}, SamplingAdvice))
    return advice


def _of_modelfile(model: OllamaModel) -> Preset:
    system, sampling = None, {}
    with suppress(*UNREADABLE):
        system = read_text(model.layers["system"]).strip() or None
    with suppress(*UNREADABLE):
        sampling = sensible_sampling(dict(json.loads(read_text(model.layers["params"]))))
    return Preset(system, sampling)
