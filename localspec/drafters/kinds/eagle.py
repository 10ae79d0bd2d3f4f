"""EAGLE-3 and 3.1 heads, which run one layer over three of the target's hidden states."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from localspec.drafters import head_spec
from localspec.drafters.head_drafter import HeadDrafter
from localspec.drafters.spec import DraftCost, RelativeTime
from localspec.engine.spec_decode.asks import Asking
from localspec.models.catalog.entries import Head
from localspec.models.convert.eagle_config import EAGLE_TAPS
from localspec.models.gguf.head_kinds import EAGLE3, HEAD_TITLES
from localspec.models.gguf.local import LocalModel
from localspec.models.gguf.model import GgufModel
from localspec.models.info import ModelInfo
from localspec.runtime.batches.part import HeadPart
from localspec.runtime.batches.scores import Scores
from localspec.runtime.batches.state_log import States
from localspec.runtime.layout import Wiring

if TYPE_CHECKING:  # Planning must not load llama.cpp.
    from localspec.runtime.head import HeadSlot


class HostNorms(NamedTuple):
    """EAGLE 3.1 adds these two norms. llama.cpp knows neither, so they are applied in NumPy."""

    each_tap: bool
    output_gain: NDArray[np.float32] | None
    epsilon: float


class EagleSpec(head_spec.HeadSpec):
    kind = EAGLE3

    @classmethod
    def read(cls, head: GgufModel, target: ModelInfo) -> Self:
        subset = head_spec.subset_of(target, head, "output.weight")
        wiring = Wiring(head_spec.tapped_layers(head, target), subset=subset)
        return cls(head_spec.head_info(head, target), wiring, head.header.number("block_count"))

    @classmethod
    def listed(cls, head: Head, target: ModelInfo) -> Self:
        subset = head_spec.subset_of(target)  # Only its header tells of a reduced vocabulary.
        wiring = Wiring(tuple(range(EAGLE_TAPS)), shares_cache=not head.own_cache, subset=subset)
        return cls(head_spec.listed_head_info(head, target), wiring)

    def problems(self, head: GgufModel, target: ModelInfo) -> Iterator[str]:
        yield from head_spec.tap_problems(head, target, "target_hidden_size")
        header, taps = head.header, len(self.wiring.layers)
        if (self.layers, taps) != (1, EAGLE_TAPS):
            yield (
                f"it has {self.layers} layers and reads {taps} of the target's, where llama.cpp "
                f"runs 1 and {EAGLE_TAPS}"
            )
        if header.number("attention.key_length") != header.number("attention.value_length"):
            yield "its keys and values differ in size"
        if header.value("fc_norm") and header.value("norm_before_fc"):
            yield "it has both fc_norm and norm_before_fc, which cannot be applied in order"

    def cost(self, target: ModelInfo, relative_time: RelativeTime) -> DraftCost:
        has_own_output = self.info.gguf and self.info.gguf.tensor("d2t")
        own_bytes = self.info.bytes_read if has_own_output else 0
        return DraftCost(self.call_cost(target, own_bytes=own_bytes))

    def drafter(self, name: str, slot: "HeadSlot") -> HeadDrafter:
        return EagleDrafter(name, slot, read_host_norms(self.info.files))

    @property
    def title(self) -> str:
        return eagle_title(self.info.gguf)


class EagleDrafter(HeadDrafter):
    def __init__(self, name: str, head: "HeadSlot", norms: HostNorms) -> None:
        super().__init__(name, head)
        self._norms = norms

    def _append(self, tokens: Sequence[int], states: States) -> Asking[None]:
        yield from self._decode(HeadPart(tokens, (yield from self._fuse(states))))

    def _begin(self, tokens: Sequence[int], states: States) -> Asking[Scores]:
        return (yield from self._score(tokens, (yield from self._fuse(states))))

    def _extend(self, token: int) -> Asking[Scores]:
        return self._score([token], self._state)

    def _fuse(self, states: States) -> Asking[States]:
        if self._norms.each_tap:  # Their gains are part of the projection.
            taps = states.reshape(len(states), EAGLE_TAPS, -1)
            states = self._normalised(taps).reshape(states.shape)
        return self._ask(self._head.encode, states)

    def _score(self, tokens: Sequence[int], states: States) -> Asking[Scores]:
        # The head's graph selects no rows: with one output, that would be the first token's.
        (scores,), state = yield from self._decode(HeadPart(tokens, states, len(tokens), 1, 1))
        gain = self._norms.output_gain
        self._state = state if gain is None else self._normalised(state) * gain
        return scores

    def _normalised(self, states: States) -> States:
        squares = np.square(states).mean(axis=-1, keepdims=True)
        return np.asarray(states / np.sqrt(squares + self._norms.epsilon), np.float32)


def eagle_title(head: GgufModel | None) -> str:
    has_norms = head and (head.header.value("fc_norm") or head.header.value("norm_output"))
    return "EAGLE 3.1" if has_norms else HEAD_TITLES[EAGLE3]


def read_host_norms(head: LocalModel) -> HostNorms:
    header = head.header
    gain = head.read_vector("output_norm.weight") if header.value("norm_output") is True else None
    return HostNorms(
        header.value("fc_norm") is True,
        None if gain is None else gain.astype(np.float32),
        header.value("attention.layer_norm_rms_epsilon"),
    )
