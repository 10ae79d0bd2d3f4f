"""What comes with a model: from its entry in `models.toml`, Ollama's Modelfile, or its own file."""

import json
from typing import Any

from localspec.config import Preset
from localspec.errors import LocalspecError
from localspec.models.catalog.entries import Entry
from localspec.models.gguf.model import GgufModel
from localspec.models.library.ollama import UNREADABLE, OllamaModel
from localspec.sampling import SAMPLING_NAMES, Settings, checked, from_llama_cpp
from localspec.store.text import read_text

_TEXT_LAYERS = ("system", "params")
_KEYS = {  # under general.sampling
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


def preset_of(origin: Entry | OllamaModel | None) -> Preset:
    if origin is None:
        return Preset()
    if isinstance(origin, Entry):
        return Preset(origin.system or None, checked(origin.sampling), origin.load)
    if "adapter" in origin.layers:
        cause = f"Ollama's {origin.name} has a LoRA adapter, which localspec does not apply."
        raise LocalspecError(cause, "Merge it into the model, or name its base model.")
    try:
        texts = {kind: read_text(it) for kind, it in origin.layers.items() if kind in _TEXT_LAYERS}
        sampling = _sensible(dict(json.loads(texts.get("params", "{}"))))
    except UNREADABLE:
        cause = f"The system message or the parameters of Ollama's {origin.name} cannot be read."
        raise LocalspecError(cause, "Pull or create it again with Ollama.") from None
    return Preset(texts.get("system", "").strip() or None, sampling)


def advised_settings(model: GgufModel) -> dict[str, Any]:
    """A preset's settings come before those in the model's file."""
    stored = model.header.metadata
    values = {name: stored.get(f"general.sampling.{key}") for name, key in _KEYS.items()}
    rounded = {name: float(f"{it:.6g}") for name, it in values.items() if isinstance(it, float)}
    return _sensible(values | rounded) | dict(model.preset.settings)  # The file has 32 bits.


def _sensible(values: Settings) -> dict[str, Any]:
    """Pass over a seed, what is no option of sampling, and a value that makes no sense."""
    sampling = {name: values.get(name) for name in SAMPLING_NAMES if name != "seed"}
    return checked(from_llama_cpp(sampling), lambda name: None)
