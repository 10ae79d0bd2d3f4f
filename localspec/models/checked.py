"""A model known by its headers, checked for whatever would stop or abort llama.cpp."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from localspec.errors import LocalspecError
from localspec.models.dimensions import read_shape
from localspec.models.header import Header, Tensor
from localspec.models.shape import MAX_LAYERS, Shape

HEAD_ARCHITECTURES = {"eagle3": "eagle3", "dflash": "dflash", "gemma4-assistant": "mtp"}
HEAD_KINDS = {"mtp": "MTP", "eagle3": "EAGLE-3", "dflash": "DFlash", "dspark": "DSpark"}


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


def check_chat_model(origin: str, headers: Sequence[Header]) -> tuple[Tensor, ...]:
    """Return the tensors of all shards."""
    tensors = tuple(tensor for header in headers for tensor in header.tensors)
    if description := describe_other_kind(headers[0], tensors):
        raise LocalspecError(
            f"{origin} is {description}, not a language model that can run alone.",
            "Choose a chat model's main GGUF file.",
        )
    for key, most in (("block_count", MAX_LAYERS), ("context_length", 2**31)):
        if not 0 < headers[0].number(key) <= most:
            value = headers[0].value(key)
            raise LocalspecError(
                f"{origin} is damaged: its {key} is {'missing' if value is None else value}.",
                "Download it again, or choose another build.",
            )
    return tensors


def head_kind(header: Header, tensors: Sequence[Tensor]) -> str | None:
    """If the file is a draft head and nothing else."""
    names = [tensor.name for tensor in tensors]
    if any(".nextn." in name for name in names) and not any("blk.0." in name for name in names):
        return "mtp"
    return HEAD_ARCHITECTURES.get(header.architecture)


def describe_other_kind(header: Header, tensors: Sequence[Tensor]) -> str | None:
    if kind := head_kind(header, tensors):
        return f"{'a' if kind == 'dflash' else 'an'} {HEAD_KINDS[kind]} draft head"
    if header.architecture == "clip":
        return "a vision or audio projector (mmproj)"
    if (kind := str(header.metadata.get("general.type"))) in ("adapter", "imatrix"):
        return f"an {kind} file"
    if header.number("pooling_type") or (
        isinstance(causal := header.value("attention.causal"), int) and not causal
    ):
        return "an embedding model"
    if not tensors:
        return "a vocabulary without weights"
    if not isinstance(header.metadata.get("tokenizer.ggml.tokens"), list):
        return "a set of weights without a tokenizer"
    return None
