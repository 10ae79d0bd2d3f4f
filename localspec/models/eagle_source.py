"""Where an EAGLE checkpoint lies, in a folder or on the Hub, and converting it once."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.models.convert.eagle_checkpoint import HEAD_QUANTS, EagleCheckpoint, is_eagle3
from localspec.models.convert.eagle_config import CONFIG, is_converted_for, parse_config
from localspec.models.convert.safetensors import StoredTensor, list_tensors, read_listing
from localspec.models.gguf.local import LocalModel, open_model
from localspec.models.gguf.model import GgufModel
from localspec.models.hub.remote import FileStart
from localspec.models.hub.repository import HubFile, Repository
from localspec.models.install import converted_name, converting, downloads_of, fetch
from localspec.models.library.installed import Installed
from localspec.models.library.own_heads import converted_path, register_converted
from localspec.models.reference import NamedReference
from localspec.reporting import Reporter
from localspec.store.files import replacing
from localspec.store.text import MAX_TEXT_BYTES, decode_text, read_text

_HIDDEN = re.compile(r"^\.|/|optimizer")  # a Mac's "._" twins, other checkpoints, training state


@dataclass(frozen=True)
class EagleSource:
    checkpoint: EagleCheckpoint
    name: str
    reference: str
    converted: Path
    files: tuple[HubFile, ...] = ()
    installed: Installed | None = None

    def preview(self, target_layers: int) -> GgufModel:
        return self.checkpoint.preview(self.name, self.reference, target_layers)

    def convert(self, target_layers: int, reporter: Reporter) -> LocalModel:
        if self.installed:
            size = sum(tensor.size for tensor in self.preview(target_layers).tensors)
            fetch(self.installed, self.files, reporter, size)
        with converting(self.converted, reporter):
            if not is_converted_for(self.converted, target_layers):
                task = reporter.task(f"Converting {self.name}")
                with task as advance, replacing(self.converted) as scratch:
                    self.checkpoint.write(scratch, target_layers, advance)
                if not self.installed:
                    register_converted(self.converted, self.reference)
        model = open_model(self.converted, as_draft=True)
        return replace(model, name=self.name, reference=self.reference)


def in_folder(folder: Path) -> EagleSource:
    names = [file.name for file in folder.iterdir()]
    files = [folder / name for name in _checkpoint_files(str(folder), names)]
    stored = {name: each for file in files[1:] for name, each in list_tensors(file).items()}
    checkpoint = _open(str(folder), read_text(files[0]), stored, HEAD_QUANTS[0])
    return EagleSource(checkpoint, folder.name, str(folder), converted_path(folder, files))


def on_hub(reference: NamedReference, repository: Repository) -> EagleSource:
    """Fetch only the configuration and the lists of tensors."""
    name, quant = reference.name, (reference.selector or HEAD_QUANTS[0]).upper()
    files = tuple(map(repository.file, _checkpoint_files(name, repository.names)))
    stored: dict[str, StoredTensor] = {}
    for file in files[1:]:
        stored |= read_listing(file.path, file.size, FileStart(file).at_least)
    config = FileStart(files[0]).at_least(min(files[0].size, MAX_TEXT_BYTES + 1))
    checkpoint = _open(name, decode_text(config, f"{name}/{CONFIG}"), stored, quant)
    installed = Installed(
        name, quant, repository.repo, downloads_of(files), converted_name(name, quant)
    )
    shown = installed.reference.split("/", 1)[-1]
    return EagleSource(
        checkpoint, shown, installed.reference, installed.shards[0], files, installed
    )


def _checkpoint_files(origin: str, names: list[str]) -> list[str]:
    weights = sorted(
        name for name in names if name.lower().endswith(".safetensors") and not _HIDDEN.search(name)
    )
    if not weights and any(name.endswith((".bin", ".pt")) for name in names):
        raise LocalspecError(
            f"{origin} holds PyTorch's own files, which localspec does not read.",
            "Use a safetensors or GGUF build of it.",
        )
    if not weights or CONFIG not in names:
        lacking = CONFIG if weights else "safetensors or GGUF file"
        raise LocalspecError(f"{origin} holds no {lacking}.", "Give the whole checkpoint.")
    return [CONFIG, *weights]


def _open(
    origin: str, config: str, stored: Mapping[str, StoredTensor], quant: str
) -> EagleCheckpoint:
    if not is_eagle3(stored):
        raise LocalspecError(
            f"{origin} is not an EAGLE-3 or 3.1 head, the only kind of draft that is converted.",
            "Use a GGUF build of it.",
        )
    if quant not in HEAD_QUANTS:
        raise LocalspecError(
            f"{origin} cannot be converted to {quant}.", f"Choose from: {', '.join(HEAD_QUANTS)}."
        )
    return EagleCheckpoint(origin, parse_config(config, f"{origin}/{CONFIG}"), stored, quant)
