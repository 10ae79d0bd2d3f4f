"""Getting one model from one source."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from localspec.errors import SourceUnavailableError
from localspec.models import convert, library
from localspec.models.catalog import Source
from localspec.models.download import approve_download, download
from localspec.models.filenames import choose_files, quant_tag
from localspec.models.hub import HubFile, Repository
from localspec.reporting import Reporter
from localspec.runtime.quantize import QUANT_BITS
from localspec.store.files import exclusive
from localspec.store.home import home


def install(
    name: str, selector: str | None, source: Source, revision: str, reporter: Reporter
) -> library.Installed:
    repository = Repository(source.repo, revision)
    if source.format == "gguf":
        return _install_gguf(name, selector, repository, reporter)
    assert selector is not None, "catalog entries have a default quant"
    return _install_converted(name, selector.upper(), repository, source.pretokenizer, reporter)


def _install_gguf(
    name: str, selector: str | None, repository: Repository, reporter: Reporter
) -> library.Installed:
    with _blaming_the_hub_first(repository):
        names = choose_files(repository.repo, repository.names, selector)
    files = [repository.file(shard) for shard in names]
    approve_download(files, reporter)
    model = library.record(
        library.Installed(
            name, _short_selector(repository, names), repository.repo, _downloads(files)
        )
    )
    for file in files:
        download(file, reporter)
    return model


def _install_converted(
    name: str, quant: str, repository: Repository, pretokenizer: str, reporter: Reporter
) -> library.Installed:
    if quant not in QUANT_BITS:
        raise SourceUnavailableError(
            f"{repository.repo} cannot be quantized to {quant} here.",
            f"Choose from: {', '.join(QUANT_BITS)}.",
        )
    with _blaming_the_hub_first(repository):
        if not (names := convert.checkpoint_files(repository.names)):
            raise SourceUnavailableError(
                f"{repository.repo} holds no whole checkpoint.", "Use a GGUF build of the model."
            )
    files = [repository.file(file) for file in names]
    relative = f"models/{name.replace('/', '--')}-{quant}.gguf"
    destination = home() / relative
    written = convert.peak_disk_bytes(sum(file.size for file in files), quant)
    approve_download(files, reporter, also_writes=(destination, written))
    model = library.record(
        library.Installed(name, quant, repository.repo, _downloads(files), relative)
    )
    for file in files:
        download(file, reporter)
    with exclusive(home() / "locks" / f"{destination.stem}.lock", reporter):
        if not destination.exists():
            paths: dict[str, Path] = {file.name: file.path for file in files}
            convert.convert(paths, destination, quant, pretokenizer, reporter)
    return model


@contextmanager
def _blaming_the_hub_first(repository: Repository) -> Iterator[None]:
    """A file lacking from a listing of the cache is no news; why the Hub gave none is."""
    try:
        yield
    except SourceUnavailableError as lacking:
        raise repository.failure or lacking from None


def _short_selector(repository: Repository, shards: list[str]) -> str:
    tag = quant_tag(shards[0])
    with suppress(SourceUnavailableError):
        if tag and choose_files(repository.repo, repository.names, tag) == shards:
            return tag
    return shards[0]


def _downloads(files: Sequence[HubFile]) -> tuple[library.Download, ...]:
    return tuple(
        library.Download(str(file.path), str(file.blob), ours=not file.path.exists())
        for file in files
    )
