"""GGUF files on this machine that localspec did not fetch. Nothing here writes."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from localspec.models.gguf.filenames import is_gguf_name, model_stem, shard_names
from localspec.models.library.known_paths import known_paths
from localspec.models.library.ollama import UNREADABLE, ollama_models
from localspec.store.home import user_path
from localspec.store.text import read_text

OLLAMA, RUN_BY_PATH = "Ollama", "run by path"


class FoundFile(NamedTuple):
    name: str
    path: Path
    origin: str


def files_of_others() -> Iterator[FoundFile]:
    """Yield other programs' files, and then the user's own. A file may come more than once."""
    from huggingface_hub import constants  # slow to import

    yield from (FoundFile(model.name, model.path, OLLAMA) for model in ollama_models())
    for folder in _lm_studio_folders():
        yield from files_under(folder, "LM Studio")
    llama_cache = platformdirs.user_cache_dir("llama.cpp", appauthor=False, opinion=False)
    yield from files_under(user_path(os.environ.get("LLAMA_CACHE") or llama_cache), "llama.cpp")
    yield from files_under(user_path(constants.HF_HUB_CACHE), "Hugging Face")
    yield from (FoundFile(model_stem(path.name), path, RUN_BY_PATH) for path in known_paths())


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
    with suppress(*UNREADABLE):
        if pointer := read_text(user_path("~/.lmstudio-home-pointer")).strip():
            homes.append(user_path(pointer))
    for home in homes:
        yield home / "models"
        with suppress(*UNREADABLE):
            if chosen := json.loads(read_text(home / "settings.json"))["downloadsFolder"]:
                yield user_path(chosen)
