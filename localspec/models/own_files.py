"""The models on this machine that localspec did not fetch, each under a name that runs it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from localspec.errors import LocalspecError
from localspec.models.catalog.entries import load_catalog
from localspec.models.gguf.filenames import is_sidecar, shard_names
from localspec.models.library.installed import installed_models
from localspec.models.library.other_programs import OLLAMA, FoundFile, files_of_others
from localspec.models.reference import named_file

PRESET = "preset"


class OwnFile(NamedTuple):
    name: str
    """This is its path, if its name means another model."""
    path: Path
    origin: str
    size: int | None
    """This is None if a file is missing."""


def preset_files() -> list[FoundFile]:
    entries = load_catalog().entries.values()
    return [FoundFile(entry.name, Path(entry.path), PRESET) for entry in entries if entry.path]


def own_files() -> list[OwnFile]:
    """Presets and Ollama may give one file several names, and each is listed."""
    seen = {os.path.realpath(model.shards[0]) for model in installed_models()}
    listed: dict[str, OwnFile] = {}
    found = list(files_of_others())
    for name, path, origin in (*preset_files(), *found):
        real, has_own_name = os.path.realpath(path), origin in (PRESET, OLLAMA)
        if has_own_name or not (real in seen or is_sidecar(path.name)):
            seen.add(real)
            name = name if _path_of(name, found) == real else str(path)
            listed.setdefault(name, OwnFile(name, path, origin, _size(path)))
    return list(listed.values())


def _path_of(name: str, found: list[FoundFile]) -> str | None:
    with suppress(LocalspecError):
        if named := named_file(name, found):
            return os.path.realpath(named.path)
    return None


def _size(first_shard: Path) -> int | None:
    try:
        return sum(first_shard.with_name(it).stat().st_size for it in shard_names(first_shard.name))
    except (OSError, ValueError):
        return None
