"""A model on disk."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.models.gguf.filenames import is_gguf_name, model_name, shard_names
from localspec.models.gguf.head_kinds import head_kind
from localspec.models.gguf.header import Tensor, read_header
from localspec.models.gguf.model import GgufModel
from localspec.models.gguf.validation import EMBEDDING, check_chat_model, describe_other_kind
from localspec.store.stamps import Stamp

RANK = 4  # llama.cpp's number for a reranker's pooling
RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
_VECTOR_TYPES = {"F32": "<f4", "F16": "<f2", "I64": "<i8"}


@dataclass(frozen=True)
class LocalModel(GgufModel):
    stamp: Stamp
    """The files were in this state when their headers were read."""
    projector: Path | None = None
    """This projector came with the model's name. Otherwise one may lie beside the model."""

    @property
    def shards(self) -> tuple[Path, ...]:
        return self.stamp.paths

    def check_unchanged(self) -> None:
        if not self.stamp.is_current:
            raise LocalspecError(f"{self.name} changed while it was being read.", "Try again.")

    @property
    def embeds(self) -> bool:
        return describe_other_kind(self.header, self.tensors) == EMBEDDING

    @property
    def ranks(self) -> bool:
        """Many rerankers name no way of pooling, and are known by the head that gives a score."""
        width, dense = self.header.number("embedding_length"), self.tensor("cls.weight")
        has_head = self.tensor("cls.output.weight") or (dense and dense.elements == width)
        return self.embeds and bool(has_head or self.header.number("pooling_type") >= RANK)

    def check_head(self) -> None:
        """llama.cpp runs what there is of a reranker's head, and its scores then mean nothing."""
        dense, output = self.tensor("cls.weight"), self.tensor("cls.output.weight")
        labels = output.elements // max(1, self.header.number("embedding_length")) if output else 1
        fix = "Choose another reranker, or another build."
        if not (dense or output):
            problem = "lacks the head that gives its scores"
        elif not dense and self.header.architecture == "bert":
            problem = "lacks BERT's pooler (cls.weight), which llama.cpp's converter leaves out"
            fix = "Name its publisher's repository on the Hub, which localspec converts whole."
        elif labels > 1 and RERANK_TEMPLATE not in self.header.metadata:
            problem = f"sorts texts into {labels} classes, and has no single score"
        else:
            return
        raise LocalspecError(f"{self.name} {problem}.", fix)

    @property
    def size(self) -> int:
        return sum(shard.stat().st_size for shard in self.shards)

    def read_vector(self, name: str) -> NDArray[Any]:
        tensor, data = self.stored(name, _VECTOR_TYPES)
        return np.array(data.view(_VECTOR_TYPES[tensor.type])).ravel()

    def read_rows(self, name: str, rows: NDArray[np.integer] | None = None) -> NDArray[np.float32]:
        """Dequantize some rows of a tensor, or all of it."""
        import gguf

        tensor, data = self.stored(name)
        try:
            chosen = np.array(data) if rows is None else data[rows]
            return gguf.dequantize(chosen, gguf.GGMLQuantizationType[tensor.type])
        except NotImplementedError:
            raise LocalspecError(
                f"{self.name} keeps {name} as {tensor.type}, which only llama.cpp can read.",
                "Choose another quant.",
            ) from None

    def stored(
        self, name: str, types: Container[str] | None = None
    ) -> tuple[Tensor, NDArray[np.uint8]]:
        """Return the tensor with the bytes of each row, which are mapped from the file."""
        tensor, shard, offset = self.locate(name, types)
        data = np.asarray(np.memmap(shard, np.uint8, "r", offset, (tensor.size,)))
        return tensor, data.reshape(*tensor.shape[:-1], -1)

    def locate(self, name: str, types: Container[str] | None = None) -> tuple[Tensor, Path, int]:
        """Return the tensor with its file, and the offset of its data there."""
        for shard in self.shards:
            header = self.header if shard == self.shards[0] else read_header(shard)
            for tensor in header.tensors:
                is_readable = tensor.type in types if types else tensor.type
                if tensor.name == name and is_readable and tensor.size:
                    return tensor, shard, header.data_start + tensor.offset
        raise LocalspecError(f"{self.name} lacks a readable {name}.", "Choose another build.")


def open_model(
    path: Path, reference: str | None = None, *, as_draft: bool = False, may_embed: bool = False
) -> LocalModel:
    """Check the model that `path`, which may be any of its shards, belongs to."""
    stamp = Stamp.of(shards := find_shards(path))
    headers = [read_header(shard) for shard in shards]
    tensors = check_chat_model(str(shards[0]), headers, as_draft=as_draft, may_embed=may_embed)
    name = model_name(path.name, reference, is_head=bool(head_kind(headers[0], tensors)))
    return LocalModel(name, reference or str(shards[0]), headers[0], tensors, stamp)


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
