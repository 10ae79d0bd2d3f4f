"""A model or a draft head, known by headers that have passed `vetting`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from localspec.models.dimensions import read_shape
from localspec.models.header import Header, Tensor
from localspec.models.shape import Shape

MTP, EAGLE3, DFLASH = "mtp", "eagle3", "dflash"
ASSISTANT = "gemma4-assistant"  # an architecture
HEAD_KINDS = {MTP: "MTP", EAGLE3: "EAGLE-3", DFLASH: "DFlash", "dspark": "DSpark",
              "lilicorr": "LiliCorr"}  # fmt: skip
VERSION_KEY, HEAD_VERSION = "localspec.version", 1  # of the heads that localspec makes


@dataclass(frozen=True)
class Gguf:
    name: str
    """For display."""
    reference: str
    """A MODEL argument that finds these files again, from any folder."""
    header: Header
    """Of the first shard."""
    tensors: tuple[Tensor, ...]
    """Of all shards."""

    @functools.cached_property
    def shape(self) -> Shape:
        return read_shape(self.header, self.tensors)

    @property
    def chat_template(self) -> str | None:
        template = self.header.metadata.get("tokenizer.chat_template")
        return template if isinstance(template, str) and template.strip() else None

    @property
    def has_mtp_head(self) -> bool:
        return any(".nextn.eh_proj" in tensor.name for tensor in self.tensors)

    @property
    def is_head(self) -> bool:
        return head_kind(self.header, self.tensors) is not None

    def tensor(self, name: str) -> Tensor | None:
        return next((tensor for tensor in self.tensors if tensor.name == name), None)


def head_kind(header: Header, tensors: Sequence[Tensor]) -> str | None:
    """If the file is a draft head and nothing else."""
    names = [tensor.name for tensor in tensors]
    if any(".nextn." in name for name in names) and not any("blk.0." in name for name in names):
        return MTP
    if header.architecture != DFLASH:
        return {EAGLE3: EAGLE3, ASSISTANT: MTP}.get(header.architecture)
    if "markov_w1.weight" in names:
        return "dspark"
    is_lilicorr = "lilicorr.hidden_size" in header.metadata
    return "lilicorr" if is_lilicorr and "selector_hidden.weight" not in names else DFLASH
