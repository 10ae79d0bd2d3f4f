"""From a MODEL argument to files: what is on disk first, then each source in order."""

from collections.abc import Sequence
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.models.catalog import Source, load_catalog
from localspec.models.filenames import DEFAULT_QUANTS
from localspec.models.library import Installed, installed_models
from localspec.models.local import LocalModel, open_model
from localspec.models.reference import CatalogReference, HubReference, parse_reference
from localspec.reporting import Reporter


def obtain(model: str, reporter: Reporter) -> LocalModel:
    """Fetches the model if need be. One that is already here costs no request."""
    reference = parse_reference(model)
    if isinstance(reference, Path):
        return open_model(reference)

    selector, sources = _where_to_look(reference)
    if present := [found for found in _matching(reference.name, selector) if found.complete]:
        installed = min(present, key=_preference)
    else:
        from localspec.models.install import install  # The Hub client is slow to import.

        installed = install(reference.name, selector, sources, reference.revision, reporter)
    return open_model(installed.shards[0], installed.reference)


def known_drafts(model: LocalModel) -> tuple[str, ...]:
    """The catalog's drafts for a model, best first."""
    catalog = load_catalog()
    match parse_reference(model.reference):
        case CatalogReference(name):
            return catalog.entry(name).drafts
        case HubReference(repo) if known := catalog.find_repo(repo):
            return known[0].drafts
    return ()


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


def _where_to_look(
    reference: CatalogReference | HubReference,
) -> tuple[str | None, Sequence[Source]]:
    """The quant or file that is meant, and the sources to try."""
    catalog = load_catalog()
    if isinstance(reference, CatalogReference):
        entry = catalog.entry(reference.name)
        return reference.selector or entry.quant, entry.sources
    if known := catalog.find_repo(reference.repo):
        entry, source = known
        return reference.selector or entry.quant, [source]
    return reference.selector, [Source("gguf", reference.repo)]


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
