"""From a MODEL argument to files: what is on disk first, then each source in order."""

from collections.abc import Sequence
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.models.catalog import Entry, Source, load_catalog
from localspec.models.filenames import DEFAULT_QUANTS
from localspec.models.library import Installed, installed_models
from localspec.models.local import LocalModel, open_model
from localspec.models.reference import (
    CatalogReference,
    HubReference,
    NamedReference,
    parse_named,
    parse_reference,
)
from localspec.reporting import Reporter


def obtain(model: str, reporter: Reporter, *, as_draft: bool = False) -> LocalModel:
    """Fetches the model if need be. One that is already here costs no request."""
    if here := open_if_here(model, as_draft=as_draft):
        return here
    from localspec.models.install import install  # The Hub client is slow to import.

    reference = parse_named(model)
    installed = install(reference.name, *where_to_look(reference), reference.revision, reporter)
    return open_model(installed.shards[0], installed.reference, as_draft=as_draft)


def open_if_here(model: str, *, as_draft: bool = False) -> LocalModel | None:
    reference = parse_reference(model)
    if isinstance(reference, Path):
        return open_model(reference, as_draft=as_draft)
    if installed := find_complete(reference):
        return open_model(installed.shards[0], installed.reference, as_draft=as_draft)
    return None


def find_complete(reference: NamedReference) -> Installed | None:
    """Without reading its header."""
    selector, _ = where_to_look(reference)
    present = [found for found in _matching(reference.name, selector) if found.complete]
    return min(present, key=_preference, default=None)


def catalog_entry(model: str) -> Entry | None:
    """The entry that a name stands for, or that lists a repository."""
    match parse_reference(model):
        case CatalogReference(name):
            return load_catalog().entry(name)
        case HubReference(repo) if known := load_catalog().find_repo(repo):
            return known[0]
    return None


def find_installed(model: str) -> list[Installed]:
    """What localspec has fetched under this name: one quant, or all if none is named."""
    reference = parse_reference(model)
    if isinstance(reference, Path):
        raise LocalspecError(
            f"{reference} is a path, and localspec removes only what it fetched.",
            "Give a name from `localspec list`.",
        )
    if found := _matching(reference.name, reference.selector):
        return found
    if isinstance(reference, CatalogReference):
        load_catalog().entry(reference.name)  # A misspelt name gets its suggestion.
    raise LocalspecError(f"{model} is not downloaded.", "`localspec list` shows what is.")


def where_to_look(reference: NamedReference) -> tuple[str | None, Sequence[Source]]:
    """The quant or file that is meant, and the sources to try."""
    catalog = load_catalog()
    if isinstance(reference, CatalogReference):
        entry = catalog.entry(reference.name)
        quant = entry.quant_for(reference.selector)
        return quant, entry.sources_for(quant)
    if known := catalog.find_repo(reference.repo):
        entry, source = known
        # A checkpoint has no quants of its own to choose from.
        has_usual = source.format != "gguf" or entry.quant in source.gib
        return reference.selector or (entry.quant if has_usual else None), [source]
    return reference.selector, [Source(reference.repo)]


def _matching(name: str, selector: str | None) -> list[Installed]:
    def selected(model: Installed) -> bool:
        return (
            selector is None
            or selector.lower() == model.selector.lower()
            or _path_in_repo(model) == selector
        )

    return [
        model
        for model in installed_models()
        if model.name.lower() == name.lower() and selected(model)
    ]


def _path_in_repo(model: Installed) -> str:
    """Of the first shard. The cache holds it at snapshots/COMMIT/PATH."""
    return model.shards[0].as_posix().rpartition("/snapshots/")[2].partition("/")[2]


def _preference(model: Installed) -> int:
    return (*DEFAULT_QUANTS, model.selector).index(model.selector)
