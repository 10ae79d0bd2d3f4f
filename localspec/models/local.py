"""A model on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.models.checked import Gguf, check_chat_model, head_kind
from localspec.models.filenames import is_gguf_name, model_stem, shard_names
from localspec.models.header import read_header

_VECTOR_TYPES = {"F32": "<f4", "F16": "<f2", "I64": "<i8"}


@dataclass(frozen=True)
class LocalModel(Gguf):
    shards: tuple[Path, ...]

    def read_vector(self, name: str) -> NDArray[Any]:
        for shard in self.shards:
            header = self.header if shard == self.shards[0] else read_header(shard)
            for tensor in header.tensors:
                if tensor.name == name and (kind := _VECTOR_TYPES.get(tensor.type)):
                    offset = header.data_start + tensor.offset
                    return np.fromfile(shard, kind, tensor.elements, offset=offset)
        raise LocalspecError(f"{self.name} lacks a readable {name}.", "Choose another build.")


def open_model(path: Path, reference: str | None = None, *, as_draft: bool = False) -> LocalModel:
    """Check the model that `path`, which may be any of its shards, belongs to."""
    shards = find_shards(path)
    headers = [read_header(shard) for shard in shards]
    tensors = check_chat_model(str(shards[0]), headers, as_draft=as_draft)
    name = model_stem(path.name)
    if reference and not (is_gguf_name(reference) and head_kind(headers[0], tensors)):
        name = reference.split("/", 1)[-1]
    return LocalModel(name, reference or str(shards[0]), headers[0], tensors, shards)


def find_shards(path: Path) -> tuple[Path, ...]:
    if path.is_dir():
        inside = sorted(file for file in path.iterdir() if is_gguf_name(file.name))
        example = f", such as {inside[0]}" if inside else ""
        raise LocalspecError(f"{path} is a folder.", f"Give the path of a .gguf file{example}.")
    if not path.exists():
        raise LocalspecError(f"There is no file {path}.", "Check the path.")
    shards = tuple(path.with_name(name) for name in shard_names(path.name))
    for shard in shards:
        if not shard.exists():
            raise LocalspecError(
                f"The shard {shard} is missing.", f"Put all {len(shards)} shards in one folder."
            )
    return shards
