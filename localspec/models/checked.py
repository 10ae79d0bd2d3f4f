"""A model known by its headers, checked for whatever would stop or abort llama.cpp."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from localspec.errors import LocalspecError
from localspec.models.dimensions import read_shape
from localspec.models.header import Header, Tensor
from localspec.models.shape import MAX_LAYERS, Shape

MTP, EAGLE3, DFLASH = "mtp", "eagle3", "dflash"
ASSISTANT = "gemma4-assistant"  # an architecture
HEAD_KINDS = {MTP: "MTP", EAGLE3: "EAGLE-3", DFLASH: "DFlash", "dspark": "DSpark",
              "lilicorr": "LiliCorr"}  # fmt: skip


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


def check_chat_model(
    origin: str, headers: Sequence[Header], *, as_draft: bool = False
) -> tuple[Tensor, ...]:
    """Return the tensors of all shards. A draft may also be a head."""
    tensors = tuple(tensor for header in headers for tensor in header.tensors)
    is_head = head_kind(headers[0], tensors) is not None
    if not (is_head and as_draft) and (description := describe_other_kind(headers[0], tensors)):
        raise LocalspecError(
            f"{origin} is {description}, not a language model that can run alone.",
            "Choose a chat model's main GGUF file" + ", and give this to --draft" * is_head + ".",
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
        return MTP
    if header.architecture != DFLASH:
        return {EAGLE3: EAGLE3, ASSISTANT: MTP}.get(header.architecture)
    if "markov_w1.weight" in names:
        return "dspark"
    is_lilicorr = "lilicorr.hidden_size" in header.metadata
    return "lilicorr" if is_lilicorr and "selector_hidden.weight" not in names else DFLASH


def describe_other_kind(header: Header, tensors: Sequence[Tensor]) -> str | None:
    if kind := head_kind(header, tensors):
        return f"{'an' if kind in (MTP, EAGLE3) else 'a'} {HEAD_KINDS[kind]} draft head"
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
