"""GGUF files that other programs keep on this machine. Nothing here writes."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs
from huggingface_hub import constants

from localspec.errors import LocalspecError
from localspec.models.gguf.filenames import is_gguf_name, model_stem, shard_names
from localspec.store.home import user_path
from localspec.store.text import read_text

_OLLAMA_SERVICE = "/usr/share/ollama/.ollama/models"  # where its Linux installer keeps them
_OLLAMA_WEIGHTS = "application/vnd.ollama.image.model"
_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")
_UNREADABLE = (LocalspecError, ValueError, LookupError, TypeError, RecursionError)


class FoundFile(NamedTuple):
    name: str
    path: Path
    origin: str


def files_of_other_programs() -> Iterator[FoundFile]:
    yield from files_under(user_path(constants.HF_HUB_CACHE), "Hugging Face")
    llama_cache = platformdirs.user_cache_dir("llama.cpp", appauthor=False, opinion=False)
    yield from files_under(user_path(os.environ.get("LLAMA_CACHE") or llama_cache), "llama.cpp")
    for folder in _lm_studio_folders():
        yield from files_under(folder, "LM Studio")
    for place in (os.environ.get("OLLAMA_MODELS"), "~/.ollama/models", _OLLAMA_SERVICE):
        if place:
            yield from _ollama_models(user_path(place))


def files_under(top: Path, origin: str, *, recursive: bool = True) -> Iterator[FoundFile]:
    visited = set()
    for folder, subfolders, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        goes_on = recursive and real not in visited  # Links may form a loop.
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if goes_on and name[0] != ".")
        firsts = {shard_names(name)[0] for name in names if is_gguf_name(name) and name[0] != "."}
        for name in sorted(firsts):
            yield FoundFile(model_stem(name), Path(folder, name), origin)


def _lm_studio_folders() -> Iterator[Path]:
    homes = [user_path("~/.lmstudio"), user_path("~/.cache/lm-studio")]
    with suppress(*_UNREADABLE):
        if pointer := read_text(user_path("~/.lmstudio-home-pointer")).strip():
            homes.append(user_path(pointer))
    for home in homes:
        yield home / "models"
        with suppress(*_UNREADABLE):
            if chosen := json.loads(read_text(home / "settings.json"))["downloadsFolder"]:
                yield user_path(chosen)


def _ollama_models(top: Path) -> Iterator[FoundFile]:
    """Its files are named by their hash. The names are in manifests/HOST/OWNER/MODEL/TAG."""
    with suppress(OSError):
        for manifest in sorted(top.glob("manifests/*/*/*/*")):
            with suppress(*_UNREADABLE):
                for layer in json.loads(read_text(manifest))["layers"]:
                    digest = _DIGEST.fullmatch(layer["digest"])
                    if digest and layer["mediaType"] == _OLLAMA_WEIGHTS:
                        name = f"{manifest.parent.name}:{manifest.name}"
                        yield FoundFile(name, top / "blobs" / f"sha256-{digest[1]}", "Ollama")
