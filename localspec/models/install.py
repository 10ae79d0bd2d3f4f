"""Getting a model from the first of its sources that has it."""

import re
from collections.abc import Sequence

from localspec.errors import SourceUnavailableError
from localspec.models import convert, library
from localspec.models.catalog import Source
from localspec.models.download import approve_download, download
from localspec.models.filenames import mtp_sidecars
from localspec.models.hub import HubFile, Repository
from localspec.reporting import Reporter
from localspec.runtime.quantize import QUANT_BITS
from localspec.store.files import exclusive
from localspec.store.home import home

_Found = tuple[library.Installed, list[HubFile]]


def install(
    name: str, selector: str | None, sources: Sequence[Source], revision: str, reporter: Reporter
) -> library.Installed:
    failures: list[SourceUnavailableError] = []
    for source in sources:
        try:
            find = _find_gguf if source.format == "gguf" else _find_checkpoint
            model, files = find(name, selector, Repository(source.repo, revision))
            if failures:
                reporter.notice(f"{failures[-1].cause} Using {source.repo} instead.")
            return _fetch(model, files, source, reporter)
        except SourceUnavailableError as failure:
            failures.append(failure)
    raise SourceUnavailableError(" ".join(each.cause for each in failures), failures[-1].fix)


def _find_gguf(name: str, selector: str | None, repository: Repository) -> _Found:
    shards = repository.choose(selector)
    files = [repository.file(shard) for shard in shards]
    selector = repository.selector_for(shards)
    sidecars = mtp_sidecars(repository.names)
    model = library.Installed(name, selector, repository.repo, downloads_of(files), None, sidecars)
    return model, files


def _find_checkpoint(name: str, selector: str | None, repository: Repository) -> _Found:
    if (quant := str(selector).upper()) not in QUANT_BITS:
        raise SourceUnavailableError(
            f"{repository.repo} cannot be quantized to {quant} here.",
            f"Choose from: {', '.join(QUANT_BITS)}.",
        )
    with repository.blaming_the_hub_first():
        if not (names := convert.checkpoint_files(repository.names)):
            raise SourceUnavailableError(
                f"{repository.repo} holds no whole checkpoint.", "Use a GGUF build of the model."
            )
    files = [repository.file(file) for file in names]
    converted = converted_name(name, quant)
    return library.Installed(name, quant, repository.repo, downloads_of(files), converted), files


def _fetch(
    model: library.Installed, files: list[HubFile], source: Source, reporter: Reporter
) -> library.Installed:
    result, also_writes = model.shards[0], None
    if model.converted:
        checkpoint_bytes = sum(file.size for file in files)
        also_writes = result, convert.peak_disk_bytes(checkpoint_bytes, model.selector)
    approve_download(files, reporter, also_writes=also_writes)
    model = library.record(model)
    for file in files:
        download(file, reporter)
    if model.converted:
        with exclusive(home() / "locks" / f"{result.stem}.lock", reporter):
            if not result.exists():
                paths = {file.name: file.path for file in files}
                convert.convert(paths, result, model.selector, source.pretokenizer, reporter)
    return model


def converted_name(name: str, quant: str) -> str:
    return f"models/{re.sub(r'[^A-Za-z0-9._-]', '--', name)}-{quant}.gguf"


def downloads_of(files: Sequence[HubFile]) -> tuple[library.Download, ...]:
    return tuple(
        library.Download(str(file.path), str(file.blob), ours=not file.path.exists())
        for file in files
    )
