"""Ollama's models, under Ollama's names. Nothing here writes.

Its files are named by their hash, and manifests/HOST/OWNER/MODEL/TAG lists those of a model.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from localspec.errors import LocalspecError
from localspec.store.home import user_path
from localspec.store.text import read_text

UNREADABLE = (LocalspecError, ValueError, LookupError, TypeError, RecursionError)
_OF_THE_SERVICE = "/usr/share/ollama/.ollama/models"  # where its Linux installer keeps them
_LAYER = re.compile(r"application/vnd\.ollama\.image\.(\w+) sha256:([0-9a-f]{64})")


class OllamaModel(NamedTuple):
    name: str
    layers: dict[str, Path]
    """It has a "model", and perhaps a "projector", "system", "params" and "adapter"."""

    @property
    def path(self) -> Path:
        return self.layers["model"]


def ollama_models(name: str | None = None) -> Iterator[OllamaModel]:
    """Yield all, or those of this name. Without a tag, a name means "latest"."""
    wanted = name and (name if ":" in name else f"{name}:latest").lower()
    for place in filter(None, (os.getenv("OLLAMA_MODELS"), "~/.ollama/models", _OF_THE_SERVICE)):
        top = user_path(place)
        with suppress(OSError):
            for manifest in sorted(top.glob("manifests/*/*/*/*")):
                if wanted in (None, (own := _name_of(manifest)).lower()):
                    layers = _layers(manifest, top)
                    if "model" in layers and layers["model"].exists():
                        yield OllamaModel(own, layers)


def _name_of(manifest: Path) -> str:
    host, owner, model, tag = manifest.parts[-4:]
    name = f"{host}/{owner}/{model}:{tag}"
    if host == "registry.ollama.ai":
        return name.removeprefix(f"{host}/").removeprefix("library/")
    return name


def _layers(manifest: Path, top: Path) -> dict[str, Path]:
    with suppress(*UNREADABLE):
        listed = json.loads(read_text(manifest))["layers"]
        layers = (_LAYER.fullmatch(f"{each['mediaType']} {each['digest']}") for each in listed)
        return {layer[1]: top / "blobs" / f"sha256-{layer[2]}" for layer in layers if layer}
    return {}
