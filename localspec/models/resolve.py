"""From a MODEL argument to files: what is on disk first, then each source in order."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from localspec.errors import LocalspecError
from localspec.models.catalog.entries import Entry, Source, load_catalog, user_catalog_path
from localspec.models.convert.eagle_config import is_converted_for
from localspec.models.gguf.filenames import DEFAULT_QUANTS, is_gguf_name, quant_spellings
from localspec.models.gguf.local import LocalModel, open_model
from localspec.models.library.installed import Installed, installed_models
from localspec.models.reference import (
    CatalogReference,
    HubReference,
    NamedFile,
    NamedReference,
    named_file,
    parse_named,
    parse_reference,
)
from localspec.reporting import Reporter, shell_command
from localspec.store.home import user_path

if TYPE_CHECKING:
    from localspec.models.eagle_source import EagleSource


def obtain(
    model: str,
    reporter: Reporter,
    *,
    as_draft: bool = False,
    may_embed: bool = False,
    with_projector: bool = False,
) -> LocalModel:
    """Fetch the model if need be. One that is already here costs no request."""
    if here := open_if_here(model, as_draft=as_draft, may_embed=may_embed):
        return here
    from localspec.models.install import install  # The Hub client is slow to import.

    reference = parse_named(model)
    place = (*where_to_look(reference), reference.revision)
    new = install(reference.name, *place, reporter, with_projector=with_projector)
    return open_model(new.shards[0], new.reference, as_draft=as_draft, may_embed=may_embed)


def open_if_here(
    model: str, *, as_draft: bool = False, may_embed: bool = False
) -> LocalModel | None:
    if named := named_file(model):
        check_named(named)
        return open_model(named.path, named.reference, as_draft=as_draft, may_embed=may_embed)
    reference = parse_reference(model)
    if isinstance(reference, Path):
        return open_model(reference, as_draft=as_draft, may_embed=may_embed)
    if here := find_complete(reference):
        return open_model(here.shards[0], here.reference, as_draft=as_draft, may_embed=may_embed)
    return None


def check_named(named: NamedFile) -> None:
    if named.entry and not named.path.exists():
        cause = f"The `path` of {named.entry.name} is {named.path}, and there is no such file."
        raise LocalspecError(cause, f"Correct it in {user_catalog_path()}.")
    if named.ollama and "adapter" in named.ollama.layers:
        cause = f"Ollama's {named.ollama.name} has a LoRA adapter, which localspec does not apply."
        raise LocalspecError(cause, "Merge it into the model, or name its base model.")


def find_complete(reference: NamedReference) -> Installed | None:
    selector, _ = where_to_look(reference)
    present = [found for found in _matching(reference.name, selector) if found.complete]
    return min(present, key=preference, default=None)


def catalog_entry(model: str) -> Entry | None:
    if named := named_file(model):
        return named.entry
    match parse_reference(model):
        case CatalogReference(name):
            return load_catalog().entry(name)
        case HubReference(repo) if known := load_catalog().find_repo(repo):
            return known[0]
    return None


def find_installed(model: str) -> list[Installed]:
    """List what localspec has fetched under this name: one quant, or all if none is named."""
    reference = parse_reference(model)
    if isinstance(reference, Path):
        raise _not_ours(model.strip(), reference)
    for selector in quant_spellings(reference.selector) if reference.selector else [None]:
        if found := _matching(reference.name, selector):
            return found
    if isinstance(reference, CatalogReference):
        load_catalog().entry(reference.name)  # A misspelt name gets its suggestion.
    raise LocalspecError(f"{model} is not downloaded.", "`localspec list` shows what is.")


def _not_ours(model: str, path: Path) -> LocalspecError:
    subject, fix = f"{path} is a path", "Give the name of a download from `localspec list`."
    if (named := named_file(model)) and named.ollama:
        subject = f"{named.ollama.name} is Ollama's"
        fix = f"Run `{shell_command(['ollama', 'rm', named.ollama.name])}`."
    elif named and named.entry:
        subject, fix = f"{model} is a preset", f"Take its entry out of {user_catalog_path()}."
    elif named:
        subject, fix = f"{model} is {path}", "Delete it with the program that put it there."
    return LocalspecError(f"{subject}, and localspec removes only what it fetched or made.", fix)


def where_to_look(reference: NamedReference) -> tuple[str | None, Sequence[Source]]:
    catalog = load_catalog()
    if isinstance(reference, CatalogReference):
        entry = catalog.entry(reference.name)
        if not entry.sources:
            cause = f"{entry.name} is one file, and has no quants to choose from."
            raise LocalspecError(cause, f"Leave out :{reference.selector}.")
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
        names = {model.selector.upper(), *model.aliases, _path_in_repo(model).upper()}
        return not selector or not names.isdisjoint(
            (selector.upper(), quant_spellings(selector)[0])
        )

    return [
        model
        for model in installed_models()
        if model.name.lower() == name.lower() and selected(model)
    ]


def _path_in_repo(model: Installed) -> str:
    """The cache holds the first shard at snapshots/COMMIT/PATH."""
    return model.shards[0].as_posix().rpartition("/snapshots/")[2].partition("/")[2]


def preference(model: Installed) -> int:
    return (*DEFAULT_QUANTS, model.selector).index(model.selector)


def find_checkpoint(text: str, target_layers: int) -> "EagleSource | None":
    """Return the checkpoint that a --draft value names, unless the library has it ready."""
    if folder := _checkpoint_folder(text):
        from localspec.models.eagle_source import in_folder  # slow to import

        return in_folder(folder)
    reference = parse_reference(text)
    if not isinstance(reference, HubReference) or catalog_entry(text):
        return None
    if is_gguf_name(reference.selector or ""):
        return None
    here = find_complete(reference)
    if here and (not here.converted or is_converted_for(here.shards[0], target_layers)):
        return None
    from localspec.models.eagle_source import on_hub
    from localspec.models.hub.repository import Repository

    repository = Repository(reference.repo, reference.revision)
    if not repository.names or any(map(is_gguf_name, repository.names)):
        return None
    with repository.blaming_the_hub_first():
        return on_hub(reference, repository)


def _checkpoint_folder(text: str) -> Path | None:
    path = user_path(text.strip())
    with suppress(OSError, ValueError):
        if path.is_file() and path.name.lower().endswith((".safetensors", ".json")):
            return path.parent
        names = [file.name.lower() for file in path.iterdir()]
        has_weights = any(name.endswith(".safetensors") for name in names)
        if has_weights or ("config.json" in names and not any(map(is_gguf_name, names))):
            return path
    return None
