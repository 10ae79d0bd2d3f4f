"""The record of what localspec fetched or made: what works offline, and what `rm` may delete."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec

from localspec.models.gguf.filenames import DEFAULT_QUANTS, converted_projector, quant_spellings
from localspec.store.files import Format, name_for
from localspec.store.home import home

_FORMAT = Format("localspec-model", 1)
_Converted = Annotated[str, msgspec.Meta(pattern=r"^models/[\w.-]+\.gguf$")]  # `rm` deletes it.


@dataclass(frozen=True)
class Download:
    path: str
    blob: str
    """Where the cache has no links, as on Windows, it is soon gone, or is `path` itself."""
    ours: bool
    """This is False if another program had already put it there."""


@dataclass(frozen=True)
class Installed:
    """This is saved before the first byte is fetched, so an unfinished model is known too."""

    name: str
    selector: str
    """This is a quant tag, or a file's path where no tag picks that file."""
    repo: str
    downloads: Annotated[tuple[Download, ...], msgspec.Meta(min_length=1)]
    converted: _Converted | None = None
    """This file was made from the downloads. Without one, the downloads are the model's shards."""
    sidecars: Sequence[str] = ()
    """The repository had these MTP heads at the time, the best first."""
    aliases: Sequence[str] = ()
    """These tags led here as well, as Q4_K_M does where a repository has only UD-Q4_K_M."""
    projector: Download | None = None

    @property
    def reference(self) -> str:
        return f"{self.name}:{self.selector}"

    def goes_by(self, name: str, selector: str | None) -> bool:
        """The cache holds the first shard at snapshots/COMMIT/PATH, and PATH selects it too."""
        if self.name.lower() != name.lower() or not selector:
            return self.name.lower() == name.lower()
        inside = self.shards[0].as_posix().rpartition("/snapshots/")[2].partition("/")[2]
        own = {self.selector.upper(), *self.aliases, inside.upper()}
        return not own.isdisjoint((selector.upper(), quant_spellings(selector)[0]))

    @property
    def shards(self) -> list[Path]:
        if self.converted:
            return [home() / self.converted]
        return [Path(download.path) for download in self.downloads]

    @property
    def projector_path(self) -> Path | None:
        """The file may not be there."""
        if self.converted:
            return converted_projector(home() / self.converted)
        return Path(self.projector.path) if self.projector else None

    @property
    def files(self) -> tuple[Download, ...]:
        return (*self.downloads, self.projector) if self.projector else self.downloads

    @property
    def complete(self) -> bool:
        return all(shard.exists() for shard in self.shards)

    @property
    def model_bytes(self) -> int:
        return _bytes_on_disk([*self.shards, *filter(None, [self.projector_path])])

    @property
    def checkpoint_bytes(self) -> int:
        paths = [Path(download.path) for download in self.downloads]
        return _bytes_on_disk(paths) if self.converted else 0


def installed_models() -> list[Installed]:
    """Of one model's quants, the most usual comes first."""
    models = []
    for path in (home() / "library").glob("*.json"):
        try:
            models.append(msgspec.convert(_FORMAT.read(path), Installed))
        except msgspec.ValidationError:
            continue  # The next pull of that model finds its files and writes the record again.
    rank = {quant: at for at, quant in enumerate(DEFAULT_QUANTS)}
    return sorted(models, key=lambda it: (it.name, rank.get(it.selector, len(rank)), it.selector))


def save_record(model: Installed) -> Installed:
    """Save the record. A file that an earlier record calls ours stays ours."""
    ours = {file.path for other in installed_models() for file in other.files if file.ours}
    files = [replace(file, ours=file.ours or file.path in ours) for file in model.files]
    projector = files.pop() if model.projector else None
    model = replace(model, downloads=tuple(files), projector=projector)
    _FORMAT.write(_record_path(model), asdict(model))
    return model


def forget_sidecar(target: str, sidecar: str) -> None:
    """The sidecar does not suit its model, so no later start should ask the Hub about it."""
    for model in installed_models():
        if model.reference == target and sidecar in (f"{model.repo}:{n}" for n in model.sidecars):
            save_record(replace(model, sidecars=()))  # The others are its other quants.


def remove(models: Sequence[Installed]) -> int:
    """Delete the files that are ours and that no other model uses. Return the bytes freed."""
    from localspec.models.convert.llama import work_folder
    from localspec.models.hub.repository import cached_repositories, partial_path

    others = [other for other in installed_models() if other not in models]
    in_use = {file.path for other in others for file in other.files}
    unused = [
        file for model in models for file in model.files if file.ours and file.path not in in_use
    ]
    paths = {Path(file.path) for file in unused}
    cache = cached_repositories()
    deletion = cache.delete_files(
        *(
            file
            for repo in cache.repos
            for snapshot in repo.revisions
            for file in snapshot.files
            if file.file_path in paths
        )
    )
    converted = [model.shards[0] for model in models if model.converted]
    loose = {*converted, *map(converted_projector, converted)}
    loose |= {partial_path(Path(file.blob)) for file in unused}
    freed = deletion.expected_freed_size + _bytes_on_disk(list(loose))

    deletion.execute()
    for path in converted:
        shutil.rmtree(work_folder(path), ignore_errors=True)
    for path in (*loose, *map(_record_path, models)):
        path.unlink(missing_ok=True)
    return freed


def _record_path(model: Installed) -> Path:
    name = name_for(f"{model.reference} {model.repo}".lower())
    return home() / "library" / f"{name}.json"


def _bytes_on_disk(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())
