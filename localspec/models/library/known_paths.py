"""The files that were run by their path, so that `list` shows them and their name will do."""

import os
from contextlib import suppress
from pathlib import Path

from localspec.models.gguf.local import LocalModel
from localspec.store.files import Format, name_for
from localspec.store.home import home

_FORMAT = Format("localspec-model-path", 1)


def known_paths() -> list[Path]:
    """Leave out those that are gone, which may only be on a disk that is not attached."""
    records = filter(None, map(_FORMAT.read, (home() / "paths").glob("*.json")))
    paths = (str(record.get("path")) for record in records)
    return sorted(map(Path, filter(os.path.isfile, paths)))


def remember_path(model: LocalModel) -> None:
    if model.reference == str(path := model.shards[0]):
        with suppress(OSError):  # A read-only home is no reason to refuse a model.
            if _FORMAT.read(_record(path)) is None:
                _FORMAT.write(_record(path), {"path": str(path)})


def forget_path(path: Path) -> None:
    _record(path).unlink(missing_ok=True)


def _record(path: Path) -> Path:
    return home() / "paths" / f"{name_for(os.fsencode(os.path.realpath(path)))}.json"
