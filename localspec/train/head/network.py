"""An EAGLE-3 or 3.1 head in PyTorch, with llama.cpp's tensors and conventions."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from localspec.models.convert.eagle_config import EAGLE_TAPS
from localspec.models.gguf.local import LocalModel
from localspec.train.data.batches import TrainingBatch
from localspec.train.data.features import Features, channel_scales
from localspec.train.head.dimensions import Design
from localspec.train.head.export import EMBEDDINGS, FUSION, NORMS, OUTPUT, output_table

_INPUT_NORM = "enc.output_norm.weight"

GoesOn = Callable[[Tensor, Tensor], Tensor]


class Network(nn.Module):
    scales: Tensor
    output: Tensor
    speeds: Tensor
    ids: Tensor
    places: Tensor
    """This is the inverse of `ids`, with -1 for the tokens that the head does not score."""

    def __init__(self, head: LocalModel, target: LocalModel, scales: NDArray[np.float32]) -> None:
        """The taps are multiplied by `scales` and their projection is divided by them.

        That changes no result, but lets one learning rate suit every weight.
        """
        super().__init__()
        self.design = design = Design.of_head(head)
        self._option = head.header.value
        self._epsilon = head.header.value("attention.layer_norm_rms_epsilon")
        self._embedder = head if head.tensor(EMBEDDINGS) else target
        self._names = [*design.matrices, *NORMS]
        if head.tensor(_INPUT_NORM):
            self._names.append(_INPUT_NORM)
        self.weights = nn.ParameterDict(
            {_key(name): torch.empty(head.stored(name)[0].shape) for name in self._names}
        )
        self.register_buffer("scales", torch.tensor(scales))
        self.load_arrays({name: head.read_rows(name) for name in self._names})

        vocabulary = target.shape.vocabulary
        ids = head.read_vector("d2t") if head.tensor("d2t") else np.arange(vocabulary)
        places = np.full(vocabulary, -1)
        places[ids] = np.arange(len(ids))
        scorer = head if head.tensor(OUTPUT) else target
        output = scorer.read_rows(output_table(scorer))
        speeds, self._magnitude = read_rotation(head, design.head_size)
        buffers = {"ids": ids, "places": places, "output": output, "speeds": speeds}
        for name, fixed in buffers.items():
            self.register_buffer(name, torch.from_numpy(fixed), persistent=False)

    @classmethod
    def reading(cls, features: Features, head: LocalModel, target: LocalModel) -> Self:
        is_normalised = head.header.value("fc_norm") is True
        return cls(head, target, channel_scales(features, each_tap_normalised=is_normalised))

    def arrays(self) -> dict[str, NDArray[np.float32]]:
        tensors = {name: self.weights[_key(name)].detach().clone() for name in self._names}
        tensors[FUSION] *= self.scales
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    @torch.no_grad()
    def load_arrays(self, arrays: dict[str, NDArray[np.float32]]) -> None:
        for name in self._names:
            self.weights[_key(name)].copy_(torch.from_numpy(arrays[name]))
        self.weights[_key(FUSION)].div_(self.scales)

    def unroll(
        self, batch: TrainingBatch, depth: int, goes_on: GoesOn
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """A draft begins at each scored row. Yield the rows and logits of each position in it.

        As when it drafts, a later position reads the head's own state, and attends to the text up
        to its draft's origin and to that draft's earlier positions. Its token is the text's.
        """
        embedded, origins = self._norm(self._embed(batch.tokens), "attn_norm"), batch.scored
        state = self._fuse(batch.states)
        inputs = torch.cat([embedded, self._norm(state, "attn_norm_2")], -1)
        text = self._keys_and_values(inputs, batch.positions)
        state, inputs, drafts = state[origins], inputs[origins], list[Tensor]()
        for step in range(depth):
            rows, positions = origins + step, batch.positions[origins] + step
            if step:
                inputs = torch.cat([embedded[rows], self._norm(state, "attn_norm_2")], -1)
                drafts.append(self._keys_and_values(inputs, positions))
            if self._option("norm_before_residual"):
                state = inputs[:, self.design.width :]
            queries = self._rotated(self._project(inputs, "attn_q"), positions)
            attended = _attend(queries, text, drafts, origins, batch.ends)
            state = state + self._project(attended, "attn_output")
            inner = self._norm(state, "ffn_norm")
            gated = silu(self._project(inner, "ffn_gate")) * self._project(inner, "ffn_up")
            state = state + self._project(gated, "ffn_down")
            normalised = self._norm(state, "output_norm")
            logits = linear(normalised, self.output)
            yield rows, logits

            kept = (goes_on(rows, logits) & ~batch.is_last[rows]).nonzero()[:, 0]
            if not len(kept):
                return
            state = (normalised if self._option("norm_output") else state)[kept]
            origins, drafts = origins[kept], [each[kept] for each in drafts]

    def _embed(self, tokens: Tensor) -> Tensor:
        """Read the rows from the file: the whole table is larger than the rest of the head."""
        distinct, places = np.unique(tokens.cpu().numpy(), return_inverse=True)
        rows = torch.from_numpy(self._embedder.read_rows(EMBEDDINGS, distinct)).to(tokens.device)
        return rows[torch.from_numpy(places).to(tokens.device)]

    def _fuse(self, states: Tensor) -> Tensor:
        if self._option("fc_norm"):
            taps = states.view(len(states), EAGLE_TAPS, -1)
            states = rms_norm(taps, taps.shape[-1:], eps=self._epsilon).flatten(1)
        if self._option("norm_before_fc"):
            states = self._norm(states, _key(_INPUT_NORM))
        return self._project(states * self.scales, "fc").float()

    def _keys_and_values(self, inputs: Tensor, positions: Tensor) -> Tensor:
        keys = self._rotated(self._project(inputs, "attn_k"), positions)
        return torch.stack([keys, self._project(inputs, "attn_v").view(keys.shape)], 1)

    def _rotated(self, values: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self.speeds
        cos, sin = self._magnitude * angles.cos(), self._magnitude * angles.sin()
        even, odd = values.view(len(values), -1, len(self.speeds), 2).unbind(-1)
        turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
        return turned.flatten(2).to(values.dtype)

    def _project(self, values: Tensor, name: str) -> Tensor:
        return linear(values, self.weights[name])

    def _norm(self, values: Tensor, name: str) -> Tensor:
        return rms_norm(values, values.shape[-1:], self.weights[name], self._epsilon)


def _attend(
    queries: Tensor, text: Tensor, drafts: list[Tensor], origins: Tensor, ends: list[int]
) -> Tensor:
    """Attend text by text. `drafts` has the keys and values of each earlier draft token."""
    device, results = queries.device, []
    cuts = torch.searchsorted(origins, torch.tensor(ends, device=device)).tolist()
    for (start, end), (first, last) in zip(pairwise([0, *ends]), pairwise([0, *cuts]), strict=True):
        if first == last:
            continue
        earlier = torch.arange(start, end, device=device) <= origins[first:last, None]
        own = [torch.eye(last - first, dtype=torch.bool, device=device) for _ in drafts]
        pairs = torch.cat([text[start:end], *(each[first:last] for each in drafts)])
        pairs = pairs.repeat_interleave(queries.shape[1] // pairs.shape[2], 2)
        keys, values = pairs.permute(1, 2, 0, 3).chunk(2)  # each [1, head, row, head size]
        asking = queries[None, first:last].transpose(1, 2)
        result = scaled_dot_product_attention(asking, keys, values, torch.cat([earlier, *own], 1))
        results.append(result[0].transpose(0, 1).flatten(1))
    return torch.cat(results)


def _key(name: str) -> str:
    return name.removeprefix("blk.0.").removesuffix(".weight").replace(".", "_")


def read_rotation(head: LocalModel, head_size: int) -> tuple[NDArray[np.float32], float]:
    value, pairs = head.header.value, np.arange(head_size // 2)
    base, factor = value("rope.freq_base") or 10_000.0, value("rope.scaling.factor") or 1.0
    speeds, magnitude = base ** (-2 * pairs / head_size), 1.0
    if head.tensor("rope_freqs.weight"):
        speeds = speeds / head.read_vector("rope_freqs.weight")
    kind = value("rope.scaling.type") or "linear"
    if kind == "linear":
        speeds = speeds / factor
    elif kind == "yarn":  # Pairs that turn often within the original context are left as they are.
        context = value("rope.scaling.original_context_length") or head.shape.context

        def pair_that_turns(times: float) -> float:
            return head_size * math.log(context / (times * math.tau)) / (2 * math.log(base))

        first = max(0, math.floor(pair_that_turns(value("rope.scaling.yarn_beta_fast") or 32)))
        last = min(
            head_size - 1, math.ceil(pair_that_turns(value("rope.scaling.yarn_beta_slow") or 1))
        )
        slowed = np.clip((pairs - first) / max(0.001, last - first), 0, 1)
        speeds = speeds * (1 - slowed + slowed / factor)
        magnitude = 1 + 0.1 * math.log(max(1, factor))
    return np.asarray(speeds, np.float32), magnitude
