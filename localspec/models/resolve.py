"""From a MODEL argument to files, which are fetched if need be."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from localspec.models.convert.eagle_config import is_converted_for
from localspec.models.gguf.filenames import is_gguf_name
from localspec.models.gguf.local import LocalModel
from localspec.models.names import NamedModel, downloaded, find_complete, resolve
from localspec.models.reference import where_to_look
from localspec.reporting import Reporter
from localspec.store.home import user_path

if TYPE_CHECKING:
    from localspec.models.eagle_source import EagleSource


def obtain(
    model: str | NamedModel,
    reporter: Reporter,
    *,
    as_draft: bool = False,
    may_embed: bool = False,
    with_projector: bool = False,
) -> LocalModel:
    """A model that is already here costs no request."""
    if (named := resolve(model)).path is None and (source := named.source):
        from localspec.models.install import install  # The Hub client is slow to import.

        place = (*where_to_look(source), source.revision)
        named = downloaded(install(source.name, *place, reporter, with_projector=with_projector))
    return named.open(as_draft=as_draft, may_embed=may_embed)


def open_if_here(model: str | NamedModel, *, as_draft: bool = False) -> LocalModel | None:
    return named.open(as_draft=as_draft) if (named := resolve(model)).path else None


def find_checkpoint(text: str, target_layers: int) -> "EagleSource | None":
    """Return the checkpoint that a --draft value names, unless the library has it ready."""
    if folder := _checkpoint_folder(text):
        from localspec.models.eagle_source import in_folder  # slow to import

        return in_folder(folder)
    reference = (named := resolve(text)).source
    if not (reference and reference.is_repo) or named.entry:
        return None
    if is_gguf_name(reference.selector or ""):
        return None
    here = find_complete(reference)
    if here and (not here.converted or is_converted_for(here.shards[0], target_layers)):
        return None
    from localspec.models.eagle_source import on_hub
    from localspec.models.hub.repository import Repository

    repository = Repository(reference.model, reference.revision)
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
