"""From a --draft value to files. Unlike a target, a draft may be a head or its checkpoint."""

from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import TYPE_CHECKING

from localspec.errors import LocalspecError
from localspec.models.checked import MTP, Gguf, head_kind
from localspec.models.filenames import is_gguf_name, shard_names
from localspec.models.head_pairing import check_head
from localspec.models.heads import is_converted_for
from localspec.models.library import installed_models
from localspec.models.local import LocalModel, open_model
from localspec.models.reference import HubReference, parse_reference
from localspec.models.resolve import catalog_entry, find_complete
from localspec.models.stand_in import DistantModel
from localspec.store.home import user_path

if TYPE_CHECKING:
    from localspec.models.eagle_source import EagleSource

_SIDECAR_WORDS = ("mtp", "assistant")


def unconverted(text: str, target_layers: int) -> "EagleSource | None":
    """The checkpoint that a --draft value names, unless the library has it ready."""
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
    from localspec.models.hub import Repository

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


def sidecars_of(target: Gguf) -> list[str]:
    """The MTP heads in its repository, or those beside its file that suit it. Best first."""
    if isinstance(target, DistantModel):
        return [f"{target.repo}:{name}" for name in target.sidecars[:1]]
    installed = installed_models()
    if own := next((each for each in installed if each.reference == target.reference), None):
        references = [f"{own.repo}:{name}" for name in own.sidecars]
        here = {each.reference for each in installed if each.complete}
        return sorted(references, key=lambda reference: reference not in here)[:1]
    assert isinstance(target, LocalModel)
    path = target.shards[0]
    suiting = [file for file in _named_like_sidecars(path) if _suits(file, target)]
    # One folder may hold two models of the same dimensions.
    return [str(file) for file in sorted(suiting, key=lambda file: -_likeness(file, path))]


def _named_like_sidecars(target: Path) -> list[Path]:
    with suppress(OSError):
        files = [*target.parent.iterdir(), *target.parent.glob("[Mm][Tt][Pp]/*")]
        firsts = {file.with_name(shard_names(file.name)[0]) for file in files}
        return sorted(
            file
            for file in firsts - {target}
            if is_gguf_name(file.name)
            and any(word in str(file.relative_to(target.parent)).lower() for word in _SIDECAR_WORDS)
        )
    return []


def _suits(path: Path, target: Gguf) -> bool:
    with suppress(LocalspecError):
        head = open_model(path, as_draft=True)
        if head_kind(head.header, head.tensors) == MTP:
            check_head(head, target.name, target.shape, target)
            return True
    return False


def _likeness(first: Path, second: Path) -> float:
    return SequenceMatcher(None, first.name.lower(), second.name.lower()).ratio()
