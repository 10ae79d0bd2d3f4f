"""What all kinds of head share in their matching, memory, cost and construction.

Most of the mismatches that are found here would abort llama.cpp. Only the first problem of a head
is read, so each check may rely on those before it.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from operator import ne
from typing import TYPE_CHECKING, Self

import numpy as np
from msgspec.structs import replace

from localspec.drafters.head_drafter import HeadDrafter
from localspec.drafters.spec import BuiltDrafter, DraftCost, DrafterHost, DrafterSpec, RelativeTime
from localspec.drafters.vocabulary import MAX_DIFFERING_SHARE
from localspec.errors import LocalspecError
from localspec.models.catalog.entries import Head
from localspec.models.convert.eagle_config import id_map_problems
from localspec.models.gguf import architectures
from localspec.models.gguf.filenames import model_name
from localspec.models.gguf.head_kinds import HEAD_TITLES
from localspec.models.gguf.local import LocalModel
from localspec.models.gguf.model import GgufModel
from localspec.models.gguf.shape import Shape
from localspec.models.gguf.weights import Weights, weigh
from localspec.models.info import ModelInfo
from localspec.models.names import find_complete
from localspec.models.reference import parse_named
from localspec.reporting import GIB
from localspec.runtime import layout
from localspec.runtime.layout import FINAL_STATE, Subset, Wiring
from localspec.runtime.library.turns import in_turn

if TYPE_CHECKING:  # Planning must not load llama.cpp.
    from localspec.runtime.head import HeadSlot

HEAD_FIX = "`localspec drafts` lists the drafters that work with it."
OUTPUT_TENSORS = ("output.weight", "token_embd.weight")  # The second serves if they are tied.
_CALL_OVERHEAD = 0.03  # Each call of a head is assumed to add this share of a plain step.


@dataclass(frozen=True, eq=False)
class HeadSpec(DrafterSpec):
    wiring: Wiring
    layers: int = 1

    @classmethod
    @abstractmethod
    def read(cls, head: GgufModel, target: ModelInfo) -> Self:
        """Describe a head from its header, without checking it."""

    @classmethod
    @abstractmethod
    def listed(cls, head: Head, target: ModelInfo) -> Self:
        """Describe a head of the catalog by the dimensions that its kind usually has."""

    @abstractmethod
    def problems(self, head: GgufModel, target: ModelInfo) -> Iterator[str]:
        """Say why the head cannot draft. Without the target's header, compare dimensions only."""

    @abstractmethod
    def drafter(self, name: str, slot: "HeadSlot") -> HeadDrafter: ...

    @property
    def title(self) -> str:
        return HEAD_TITLES[self.kind]

    def checked(self, target: ModelInfo) -> Self:
        if self.info.gguf and (problem := next(self.problems(self.info.gguf, target), None)):
            subject = f"{self.name} cannot draft for {target.name}"
            if self.is_inside:
                subject = f"The {self.title} head in {target.name} cannot draft"
            raise LocalspecError(f"{subject}: {problem}.", HEAD_FIX)
        return self

    def cost(self, target: ModelInfo, relative_time: RelativeTime) -> DraftCost:
        return DraftCost(self.call_cost(target))

    def build(self, name: str, host: DrafterHost) -> list[BuiltDrafter]:
        context = host.open_head(self.info, self.wiring, is_inside=self.is_inside)
        first, *others = drafters = [self.drafter(name, slot) for slot in context.slots]
        with host.reporter.task(f"Warming up {self.name}") as advance:
            in_turn(lambda _: first.warm_up(advance))
        for drafter in others:
            drafter.share_costs(first)
        return [BuiltDrafter(drafter, drafter) for drafter in drafters]

    def call_cost(self, target: ModelInfo, layers: int = 1, own_bytes: float = 0) -> float:
        """A call reads `own_bytes`, or else layers like the target's and its output or a subset."""
        if own_bytes:
            return own_bytes / target.bytes_read + _CALL_OVERHEAD
        output, subset = target.weights.output / target.bytes_read, self.wiring.subset
        scored = output * subset.share if subset and subset.pays(slots=1) else output
        return layers * (1 - output) / target.shape.layers + scored + _CALL_OVERHEAD


def subset_of(target: ModelInfo, head: GgufModel | None = None, *names: str) -> Subset | None:
    """The output layer is the first of these tensors that the head has, or else the target's."""
    vocabulary, sizes = target.shape.vocabulary, (layout.SUBSET_BASE, layout.SUBSET_PAGE)
    if head and head.tensor("d2t"):
        return None
    for model, name in (*product([head], names), *product([target.gguf], OUTPUT_TENSORS)):
        if model and (tensor := model.tensor(name)):
            if tensor.shape[:-1] != (vocabulary,) or not tensor.size:
                return None
            return Subset(name, model is target.gguf, vocabulary, tensor.size // vocabulary, *sizes)
    return Subset("", True, vocabulary, target.weights.output // vocabulary, *sizes)


def catalog_heads(target: ModelInfo) -> list[Head]:
    """List the heads that have files of their own, the best first."""
    return [head for head in target.entry.heads if head.file] if target.entry else []


def like_target(target: ModelInfo, layers: int = 1, *, has_cache: bool = True) -> Shape:
    """A head's layers are like the target's full ones. For placing weights, they count as one."""
    full = target.shape.caches[:1] if has_cache else ()
    caches = tuple(replace(cache, layers=layers) for cache in full)
    return replace(target.shape, layers=1, caches=caches, recurrent=None, per_layer_width=0)


def head_info(head: GgufModel, target: ModelInfo, shape: Shape | None = None) -> ModelInfo:
    """A head with a shape of its own and no output layer borrows the target's."""
    own = weigh(head)
    if shape is None and own.tied:
        own = dataclasses.replace(own, inputs=own.tied, output=own.output - own.tied, tied=0)
    own = dataclasses.replace(own, layers=(sum(own.layers) + own.unused,), experts=(0,), unused=0)
    shape = shape or replace(head.shape, layers=1, context=target.shape.context)
    return ModelInfo(head.reference, "", head.name, head.reference, shape, own, head)


def listed_head_info(head: Head, target: ModelInfo) -> ModelInfo:
    shape = like_target(target, has_cache=head.own_cache)
    here = find_complete(parse_named(head.reference))
    name = model_name(head.file, here.reference if here else head.reference, is_head=True)
    weights = Weights.in_one_layer(round(head.gib * GIB))
    return ModelInfo(head.kind, "", name, head.reference, shape, weights)


def tapped_layers(head: GgufModel, target: ModelInfo) -> tuple[int, ...]:
    has_final = _architecture(target) in architectures.WITH_FINAL_STATE_AS_A_TAP
    last = target.shape.layers if has_final else None
    return tuple(FINAL_STATE if layer == last else layer for layer in _named_taps(head))


def mismatches(head: GgufModel, target: ModelInfo, width_key: str) -> Iterator[str]:
    """Ids are not translated for a head. A few spellings may differ, such as its mask's."""
    shape = target.shape
    if (width := head.header.number(width_key)) != shape.width:
        yield f"it is a head for a model {width:,} wide, and the target is {shape.width:,}"
    if (size := head.shape.vocabulary) != shape.vocabulary:
        yield f"its tokenizer has {size:,} tokens, and the target's {shape.vocabulary:,}"
    if target.gguf and isinstance(ours := head.header.metadata.get("tokenizer.ggml.tokens"), list):
        theirs = target.gguf.header.metadata["tokenizer.ggml.tokens"]
        differs = list(map(ne, ours, theirs))
        if (count := sum(differs)) > MAX_DIFFERING_SHARE * size:
            at = differs.index(True)
            in_target, in_draft = (each[at].decode(errors="replace") for each in (theirs, ours))
            yield (
                f"{count:,} of its tokens are not the target's. The first difference is token "
                f"{at}: {in_target!r} in the target, {in_draft!r} in the draft"
            )


def tap_problems(head: GgufModel, target: ModelInfo, width_key: str) -> Iterator[str]:
    """Check a head that reads the inputs of the target's layers."""
    yield from mismatches(head, target, width_key)
    architecture = _architecture(target)
    if architecture and architecture not in architectures.TAPPED:
        yield f"llama.cpp has no taps for the hidden states of {architecture} models"
    if not (layers := _named_taps(head)):
        yield "its header names no layers of the target to read"
    one_more = architectures.TAPPED_AFTER_THE_LAST_LAYER | architectures.WITH_FINAL_STATE_AS_A_TAP
    end = target.shape.layers + (architecture is None or architecture in one_more)
    for layer in layers:
        if not 0 <= layer < end:
            yield f"it reads layer {layer}, and the target's layers are 0 to {end - 1}"
    yield from _table_problems(head, target.shape)


def _table_problems(head: GgufModel, shape: Shape) -> Iterator[str]:
    """A head may borrow the target's embeddings and output layer, or score fewer tokens."""
    embeddings, output = head.tensor("token_embd.weight"), head.tensor("output.weight")
    if not (embeddings and output) and head.shape.width != shape.width:
        yield (
            f"it borrows the target's {'output layer' if embeddings else 'embeddings'}, but is "
            f"{head.shape.width:,} wide and the target {shape.width:,}"
        )
    if embeddings and embeddings.shape[0] < shape.vocabulary:
        yield f"it has embeddings for only {embeddings.shape[0]:,} of {shape.vocabulary:,} tokens"
    if (ids := head.tensor("d2t")) is None:
        return
    if ids.type != "I64" or not output:
        yield "its reduced vocabulary needs an output layer and a d2t map of type I64"
    if isinstance(head, LocalModel):
        yield from id_map_problems(head.read_vector("d2t"), shape.vocabulary)


def _named_taps(head: GgufModel) -> tuple[int, ...]:
    taps = head.header.value("target_layers")
    return tuple(taps.tolist()) if isinstance(taps, np.ndarray) and taps.dtype.kind in "iu" else ()


def _architecture(target: ModelInfo) -> str | None:
    return target.gguf.header.architecture if target.gguf else None
