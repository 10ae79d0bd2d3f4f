"""DFlash, DFlash2 and DSpark heads, which propose a whole block of tokens in one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from localspec.drafters import head_spec
from localspec.drafters.head_drafter import HeadDrafter
from localspec.drafters.spec import DraftCost, RelativeTime
from localspec.engine.spec_decode.asks import Asking
from localspec.models.catalog.entries import Head
from localspec.models.gguf.head_kinds import DFLASH, DSPARK
from localspec.models.gguf.model import GgufModel
from localspec.models.gguf.shape import Cache
from localspec.models.info import ModelInfo
from localspec.runtime.batches.part import HeadPart
from localspec.runtime.batches.scores import Scores, Shortlist
from localspec.runtime.batches.state_log import States
from localspec.runtime.layout import Subset, Wiring

if TYPE_CHECKING:  # Planning must not load llama.cpp.
    from localspec.runtime.head import HeadSlot

_USUAL_BLOCK, _LONGEST_BLOCK = 16, 32
# A head that is known only from the catalog is taken to be as large as the largest published one.
_LISTED_CACHE, _LISTED_TAPS = Cache(layers=5, kv_heads=8, head_size=128), 5
_OTHER_BACKBONES = ("hyper_connection.count", "attention.kv_lora_rank")


class Block(NamedTuple):
    """A block holds the newest token and then masks. DFlash2 has `candidates` for each place."""

    size: int = _USUAL_BLOCK
    mask: int = -1
    vocabulary: int = 0
    candidates: int = 0
    first_row: int = 1
    """This row scores the first draft token. In most DSpark heads it is the newest token's own."""

    def wiring(self, taps: tuple[int, ...], subset: Subset | None, *, causal: bool) -> Wiring:
        """DFlash2's scores come from its states, so none of its logits are read."""
        if self.candidates:
            return Wiring(taps, causal=causal, scored_rows=0)
        return Wiring(taps, causal=causal, scored_rows=self.size, subset=subset)


@dataclass(frozen=True, eq=False)
class DflashSpec(head_spec.HeadSpec):
    kind = DFLASH
    block: Block = field(default_factory=Block)

    @classmethod
    def read(cls, head: GgufModel, target: ModelInfo) -> Self:
        header, block = head.header, cls._read_block(head)
        is_causal = header.value("attention.causal") is True
        taps = head_spec.tapped_layers(head, target)
        wiring = block.wiring(taps, cls._subset(head, target), causal=is_causal)
        return cls(head_spec.head_info(head, target), wiring, header.number("block_count"), block)

    @classmethod
    def _read_block(cls, head: GgufModel) -> Block:
        header, mask = head.header, head.header.metadata.get("tokenizer.ggml.mask_token_id")
        return Block(
            min(header.number("block_size") or _USUAL_BLOCK, _LONGEST_BLOCK),
            mask if isinstance(mask, int) else -1,
            head.shape.vocabulary,
            header.number("selector_top_k") if head.tensor("selector_hidden.weight") else 0,
        )

    @classmethod
    def _subset(cls, head: GgufModel | None, target: ModelInfo) -> Subset | None:
        return head_spec.subset_of(target, head, "output.weight")

    @classmethod
    def listed(cls, head: Head, target: ModelInfo) -> Self:
        info = head_spec.listed_head_info(head, target)
        shape = msgspec.structs.replace(info.shape, caches=(_LISTED_CACHE,))
        wiring = Block().wiring(tuple(range(_LISTED_TAPS)), cls._subset(None, target), causal=False)
        return cls(replace(info, shape=shape), wiring, _LISTED_CACHE.layers)

    def problems(self, head: GgufModel, target: ModelInfo) -> Iterator[str]:
        yield from head_spec.tap_problems(head, target, "embedding_length")
        size, mask, vocabulary, candidates, _ = self.block
        if not 0 <= mask < vocabulary:
            yield "its header names no mask token"
        if size < 2 or candidates > vocabulary:
            yield f"its header gives a block of {size} with {candidates} candidates for each place"

    def cost(self, target: ModelInfo, relative_time: RelativeTime) -> DraftCost:
        return DraftCost(each_token=0, each_draft=self.call_cost(target, self.layers))

    def drafter(self, name: str, slot: "HeadSlot") -> HeadDrafter:
        return (Dflash2Drafter if self.block.candidates else DflashDrafter)(name, slot, self.block)

    @property
    def title(self) -> str:
        return "DFlash2" if self.block.candidates else super().title


class DsparkSpec(DflashSpec):
    """DSpark adds to each row a bias that depends on the likeliest token of the row before."""

    kind = DSPARK

    @classmethod
    def _read_block(cls, head: GgufModel) -> Block:
        first_row = 1 if head.header.value("sample_from_anchor") is False else 0
        return super()._read_block(head)._replace(candidates=0, first_row=first_row)

    @classmethod
    def _subset(cls, head: GgufModel | None, target: ModelInfo) -> None:
        """Its graph adds the biases to whole rows of logits."""

    def problems(self, head: GgufModel, target: ModelInfo) -> Iterator[str]:
        yield from super().problems(head, target)
        if not head.header.number("block_size"):
            yield "its header gives no size of block"
        has_plain_layers = not any(head.header.number(key) for key in _OTHER_BACKBONES)
        if has_plain_layers and head.tensor("joint_proj.weight"):
            yield "it has a recurrent Markov head, which llama.cpp cannot run on such layers"


class DflashDrafter(HeadDrafter):
    """The head's cache holds the target's states alone. Each row of a block scores a token."""

    drafts_blocks = True

    def __init__(self, name: str, head: "HeadSlot", block: Block) -> None:
        super().__init__(name, head)
        self._block = block
        self.max_draft_length = block.size - block.first_row

    def _append(self, tokens: Sequence[int], states: States) -> Asking[Any]:
        return self._decode(HeadPart(None, states))

    def _begin(self, tokens: Sequence[int], states: States) -> Asking[Scores]:
        yield from self._append(tokens, states)
        block = [tokens[-1], *[self._block.mask] * (self._block.size - 1)]
        self._output = yield from self._decode(self._part(block))
        return self._scores(self._block.first_row, 0)

    def _extend(self, token: int) -> Asking[Scores | None]:
        yield from ()  # The block holds the answer.
        place = self._block.first_row + len(self._path)
        previous = self._choice(place - 1, token) if place < self._block.size else None
        return None if previous is None else self._scores(place, previous)

    def _part(self, block: Sequence[int]) -> HeadPart:
        return HeadPart(block, None, len(block), scored=len(block))

    def _choice(self, place: int, token: int) -> int | None:
        """Number a token for the scores of the next place, which here do not depend on it."""
        return 0

    def _scores(self, place: int, previous: int) -> Scores:
        return self._output.scores[place]

    def reaches(self, length: int) -> bool:
        return length + self._block.size - 1 <= self._head.capacity


class Dflash2Drafter(DflashDrafter):
    """Each place has k candidates, scored after each candidate of the place before it.

    A row of the lattice holds the k ids and then the k × k scores.
    """

    def _part(self, block: Sequence[int]) -> HeadPart:
        return HeadPart(block, None, own=len(block))

    def _choice(self, place: int, token: int) -> int | None:
        """Another drafter's token may lie outside the lattice."""
        candidates = self._candidates(place).tolist()
        return candidates.index(token) if token in candidates else None

    def _scores(self, place: int, previous: int) -> Scores:
        count = self._block.candidates
        scores = self._output.states[place, count : count + count * count].reshape(count, count)
        return Shortlist(self._candidates(place), scores[previous], self._block.vocabulary)

    def _candidates(self, place: int) -> NDArray[np.int32]:
        return self._output.states[place, : self._block.candidates].astype(np.int32)
