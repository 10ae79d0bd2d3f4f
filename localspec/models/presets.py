"""What comes with a model's name: from its entry in `models.toml`, or from Ollama's Modelfile."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from localspec.config import Preset
from localspec.errors import LocalspecError
from localspec.models.catalog.entries import Entry, SamplingAdvice
from localspec.models.library.ollama import UNREADABLE, OllamaModel
from localspec.store.text import read_text

_TEXT_LAYERS = ("system", "params")


def preset_of(origin: Entry | OllamaModel | None) -> Preset:
    if origin is None:
        return Preset()
    if isinstance(origin, Entry):
        return Preset(origin.system or None, msgspec.to_builtins(origin.sampling), origin.load)
    if "adapter" in origin.layers:
        cause = f"Ollama's {origin.name} has a LoRA adapter, which localspec does not apply."
        raise LocalspecError(cause, "Merge it into the model, or name its base model.")
    try:
        texts = {kind: read_text(it) for kind, it in origin.layers.items() if kind in _TEXT_LAYERS}
        sampling = sensible_sampling(dict(json.loads(texts.get("params", "{}"))))
    except UNREADABLE:
        cause = f"The system message or the parameters of Ollama's {origin.name} cannot be read."
        raise LocalspecError(cause, "Pull or create it again with Ollama.") from None
    return Preset(texts.get("system", "").strip() or None, sampling)


def sensible_sampling(values: Mapping[str, object]) -> dict[str, Any]:
    """Pass over what is no option of sampling, and a value that makes no sense."""
    advice: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, int) and value == -1:
            value = {"top_k": 0, "repeat_last_n": 2**31}.get(name)  # no limit
        with suppress(msgspec.ValidationError):
            advice |= msgspec.to_builtins(msgspec.convert({name: value}, SamplingAdvice))
    return advice
