"""DFlash, DFlash2 and DSpark heads, which propose a whole block of tokens in one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import msgspec
import numpy as np

from localspec.drafters import head_spec
from localspec.drafters.head_drafter import HeadDrafter, HeadRuntime
from localspec.drafters.spec import DraftCost, RelativeTime
from localspec.models.catalog.entries import Head
from localspec.models.gguf.head_kinds import DFLASH, DSPARK, HEAD_TITLES
from localspec.models.gguf.model import GgufModel
from localspec.models.gguf.shape import Cache
from localspec.models.info import ModelInfo
from localspec.runtime.batches.scores import Scores, Shortlist
from localspec.runtime.batches.state_log import States
from localspec.runtime.layout import Wiring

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


@dataclass(frozen=True, eq=False)
class DflashSpec(head_spec.HeadSpec):
    kind = DFLASH
    block: Block = field(default_factory=Block)

    @classmethod
    def read(cls, head: GgufModel, target: ModelInfo) -> Self:
        header, mask = head.header, head.header.metadata.get("tokenizer.ggml.mask_token_id")
        block = Block(
            min(header.number("block_size") or _USUAL_BLOCK, _LONGEST_BLOCK),
            mask if isinstance(mask, int) else -1,
            head.shape.vocabulary,
            header.number("selector_top_k") if head.tensor("selector_hidden.weight") else 0,
        )
        is_causal = header.value("attention.causal") is True
        wiring = Wiring(
            head_spec.tapped_layers(head, target),
            causal=is_causal,
            scored_rows=0 if block.candidates else block.size,
        )
        return cls(head_spec.head_info(head, target), wiring, header.number("block_count"), block)

    @classmethod
    def listed(cls, head: Head, target: ModelInfo) -> Self:
        shape = msgspec.structs.replace(head_spec.like_target(target), caches=(_LISTED_CACHE,))
        wiring = Wiring(tuple(range(_LISTED_TAPS)), causal=False, scored_rows=_USUAL_BLOCK)
        return cls(head_spec.listed_head_info(head, shape), wiring, _LISTED_CACHE.layers)

    def problems(self, head: GgufModel, target: ModelInfo) -> Iterator[str]:
        yield from head_spec.tap_problems(head, target, "embedding_length")
        size, mask, vocabulary, candidates, _ = self.block
        if not 0 <= mask < vocabulary:
            yield "its header names no mask token"
        if size < 2 or candidates > vocabulary:
            yield f"its header gives a block of {size} with {candidates} candidates for each place"

    def cost(self, target: ModelInfo, relative_time: RelativeTime) -> DraftCost:
        return DraftCost(each_token=0, each_draft=head_spec.call_cost(target, self.layers))

    def drafter(self, name: str, slot: HeadRuntime) -> HeadDrafter:
        return (Dflash2Drafter if self.block.candidates else DflashDrafter)(name, slot, self.block)

    @property
    def title(self) -> str:
        return "DFlash2" if self.block.candidates else "DFlash"

    @property
    def llama_server_type(self) -> str:
        return f"draft-{self.title.lower()}"


class DsparkSpec(DflashSpec):
    """Its graph adds to each row a bias that depends on the likeliest token of the row before."""

    kind = DSPARK

    @classmethod
    def read(cls, head: GgufModel, target: ModelInfo) -> Self:
        spec, first_row = (
            super().read(head, target),
            head.header.value("sample_from_anchor") is False,
        )
        block = spec.block._replace(candidates=0, first_row=int(first_row))
        return replace(spec, block=block, wiring=replace(spec.wiring, scored_rows=block.size))

    def problems(self, head: GgufModel, target: ModelInfo) -> Iterator[str]:
        yield from super().problems(head, target)
        if not head.header.number("block_size"):
            yield "its header gives no size of block"
        has_plain_layers = not any(head.header.number(key) for key in _OTHER_BACKBONES)
        if has_plain_layers and head.tensor("joint_proj.weight"):
            yield "it has a recurrent Markov head, which llama.cpp cannot run on such layers"

    @property
    def title(self) -> str:
        return HEAD_TITLES[DSPARK]


class DflashDrafter(HeadDrafter):
    """Its cache holds the target's states alone. Each row of a block scores a draft token."""

    def __init__(self, name: str, head: HeadRuntime, block: Block) -> None:
        super().__init__(name, head)
        self._block = block
        self.max_draft_length = block.size - block.first_row

    def _append(self, tokens: Sequence[int], states: States) -> None:
        self._head.decode(None, states, 0)

    def _begin(self, tokens: Sequence[int], states: States) -> Scores:
        self._append(tokens, states)
        self._run([tokens[-1], *[self._block.mask] * (self._block.size - 1)])
        self._place = self._block.first_row
        return self._scores()

    def _extend(self, token: int) -> Scores | None:
        self._place += 1
        return self._scores() if self._place < self._block.size else None

    def _run(self, block: Sequence[int]) -> None:
        self._head.decode(block, None, len(block))

    def _scores(self) -> Scores:
        return self._head.scores(self._place)

    def reaches(self, length: int) -> bool:
        return length + self._block.size - 1 <= self._head.capacity


class Dflash2Drafter(DflashDrafter):
    """Each place has k candidates, scored after each candidate of the place before it.

    A row of the lattice holds the k ids and then the k × k scores.
    """

    def _run(self, block: Sequence[int]) -> None:
        self._head.decode(block, None, 0)
        self._lattice, self._previous = self._head.own_states(), 0

    def _extend(self, token: int) -> Scores | None:
        if self._place >= self._block.size or token not in (candidates := self._candidates()):
            self._place = self._block.size  # Another drafter has left the lattice.
            return None
        self._previous = candidates.index(token)
        return super()._extend(token)

    def _scores(self) -> Scores:
        count = self._block.candidates
        scores = self._lattice[self._place, count : count + count * count].reshape(count, count)
        ids = np.array(self._candidates(), np.int32)
        return Shortlist(ids, scores[self._previous], self._block.vocabulary)

    def _candidates(self) -> list[int]:
        ids: list[int] = self._lattice[self._place, : self._block.candidates].astype(int).tolist()
        return ids
