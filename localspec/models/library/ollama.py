"""Ollama's models, under Ollama's names. Nothing here writes.

Its files are named by their hash, and manifests/HOST/OWNER/MODEL/TAG lists those of a model.
"""

import functools
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from localspec.errors import LocalspecError
from localspec.models.gguf.header import read_header
from localspec.store.home import user_path
from localspec.store.text import read_text

UNREADABLE = (LocalspecError, ValueError, LookupError, TypeError, RecursionError)
_OF_THE_SERVICE = "/usr/share/ollama/.ollama/models"  # where its Linux installer keeps them
_LAYER = re.compile(r"application/vnd\.ollama\.image\.(\w+) sha256:([0-9a-f]{64})")


class OllamaModel(NamedTuple):
    name: str
    layers: dict[str, Path]
    """There is a "model", and perhaps a "projector", "system", "params" and "adapter"."""
    licenses: tuple[Path, ...] = ()

    @property
    def path(self) -> Path:
        return self.layers["model"]


def ollama_models() -> Iterator[OllamaModel]:
    for place in filter(None, (os.getenv("OLLAMA_MODELS"), "~/.ollama/models", _OF_THE_SERVICE)):
        top = user_path(place)
        with suppress(OSError):
            for manifest in sorted(top.glob("manifests/*/*/*/*")):
                layers = dict(listed := _layers(manifest, top))
                if "model" in layers and layers["model"].exists():
                    licenses = tuple(blob for kind, blob in listed if kind == "license")
                    yield OllamaModel(_name_of(manifest), layers, licenses)


@functools.cache  # A blob is named by its hash, so it never changes.
def needs_its_engine(blob: Path) -> bool:
    """Ollama puts a vision tower into the model's own file, and has its own form of gpt-oss."""
    with suppress(LocalspecError):
        header = read_header(blob)
        has_tower = any(tensor.name.startswith(("v.", "mm.")) for tensor in header.tensors)
        return has_tower or header.architecture == "gptoss"
    return False


def _name_of(manifest: Path) -> str:
    host, owner, model, tag = manifest.parts[-4:]
    name = f"{host}/{owner}/{model}:{tag}"
    if host == "registry.ollama.ai":
        return name.removeprefix(f"{host}/").removeprefix("library/")
    return name


def _layers(manifest: Path, top: Path) -> list[tuple[str, Path]]:
    with suppress(*UNREADABLE):
        listed = json.loads(read_text(manifest))["layers"]
        layers = (_LAYER.fullmatch(f"{each['mediaType']} {each['digest']}") for each in listed)
        return [(layer[1], top / "blobs" / f"sha256-{layer[2]}") for layer in layers if layer]
    return []
