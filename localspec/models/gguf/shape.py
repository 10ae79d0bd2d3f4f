"""A model's dimensions, which decide its memory and speed, from the catalog or from a header."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from localspec.models.gguf.architectures import WITH_SNAPSHOTS
from localspec.models.gguf.header import Header, Tensor

MAX_LAYERS = 512  # llama.cpp asserts this

Count = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[int, Meta(gt=0, le=2**31)]
Layers = Annotated[int, Meta(gt=0, le=MAX_LAYERS)]
Amount = Annotated[float, Meta(gt=0, le=1e5)]
# Every so many layers, one attends in full. These headers may leave that unsaid. Any other that
# does is counted with a full cache throughout, which errs on the safe side.
_WINDOW_PERIODS = {"gemma2": 2, "gpt-oss": 2, "cohere2": 4, "olmo2": 4, "gemma3n": 5, "gemma3": 6}
_RECURRENT_TENSOR = re.compile(r"blk\.(\d+)\.(ssm_|shortconv|time_mix)")


class Record(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """This is a table of a TOML file."""


class Cache(Record, frozen=True):
    """These attention layers keep keys and values alike. Any that reuse another's do not count."""

    layers: Layers
    kv_heads: Amount
    """This is the mean, if the layers differ."""
    head_size: Positive
    value_size: Count | None = None
    """None means the head size. With latent attention (MLA) it is 0."""
    window: Count = 0

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.head_size, self.head_size if self.value_size is None else self.value_size

    @property
    def values_per_token(self) -> float:
        return self.kv_heads * sum(self.head_sizes)


class Recurrent(Record, frozen=True):
    """These layers have a state of fixed size, which is described in Mamba's terms."""

    layers: Layers
    inner_size: Positive
    state_size: Count
    groups: Count
    conv_kernel: Positive
    snapshots: bool = True

    @property
    def channels(self) -> int:
        return self.inner_size + 2 * self.groups * self.state_size

    @property
    def state_values(self) -> int:
        return (self.conv_kernel - 1) * self.channels + self.state_size * self.inner_size


class Experts(Record, frozen=True):
    count: Positive
    used: Positive
    feed_forward: Positive


class Shape(Record, frozen=True):
    billions: Amount
    layers: Layers
    """Those of a draft head inside the model do not count."""
    width: Positive
    heads: Count
    vocabulary: Positive
    context: Positive
    caches: tuple[Cache, ...] = ()
    feed_forward: Count = 0
    tied: bool = False
    per_layer_width: Count = 0
    """Each layer of a small Gemma gets an extra embedding of this width."""
    recurrent: Recurrent | None = None
    experts: Experts | None = None

    @property
    def idle_share(self) -> float:
        """One token leaves this share of the experts unused."""
        return max(0.0, 1 - self.experts.used / self.experts.count) if self.experts else 0.0

    @property
    def can_branch(self) -> bool:
        """Branches need more sequences, and those take memory with windows or recurrent state."""
        return not self.recurrent and not any(cache.window for cache in self.caches)


def read_shape(header: Header, tensors: Sequence[Tensor]) -> Shape:
    names = {tensor.name for tensor in tensors}
    layers = max(1, header.number("block_count") - header.number("nextn_predict_layers"))
    heads = header.by_layer("attention.head_count", layers)
    recurrent = {int(match[1]) for name in names if (match := _RECURRENT_TENSOR.match(name))}
    tokens = header.metadata.get("tokenizer.ggml.tokens")  # A head may have none.
    return Shape(
        billions=sum(tensor.elements for tensor in tensors) / 1e9,
        layers=layers,
        width=header.number("embedding_length"),
        heads=max(heads),
        vocabulary=len(tokens) if isinstance(tokens, list) else header.number("vocab_size"),
        context=header.number("context_length"),
        # Some hybrids do both in one layer.
        caches=_caches(
            header, heads, {n for n in recurrent if f"blk.{n}.attn_output.weight" not in names}
        ),
        feed_forward=max(header.by_layer("feed_forward_length", layers)),
        tied="output.weight" not in names,
        per_layer_width=header.number("embedding_length_per_layer_input"),
        recurrent=_recurrent(header, len(recurrent), max(heads)) if recurrent else None,
        experts=_experts(header, layers),
    )


def _caches(header: Header, heads: list[int], only_recurrent: set[int]) -> tuple[Cache, ...]:
    layers = len(heads)
    kv_heads = header.by_layer("attention.head_count_kv", layers, otherwise=heads)
    sliding = _sliding_layers(header, layers)
    groups: dict[bool, list[int]] = defaultdict(list)
    for layer in range(layers - header.number("attention.shared_kv_layers")):
        if kv_heads[layer] and layer not in only_recurrent:
            groups[sliding[layer]].append(kv_heads[layer])

    caches = []
    for slides, counts in sorted(groups.items()):
        key, value = (
            (slides and header.number(f"attention.{part}_length_swa"))
            or header.number(f"attention.{part}_length")
            or header.number("embedding_length") // max(1, *heads)
            for part in ("key", "value")
        )
        if header.number("attention.key_length_mla"):
            value = 0
        window = header.number("attention.sliding_window") if slides else 0
        value_size = None if value == key else value
        caches.append(Cache(len(counts), sum(counts) / len(counts), key, value_size, window))
    return tuple(caches)


def _sliding_layers(header: Header, layers: int) -> list[bool]:
    key = "attention.sliding_window_pattern"
    if not header.number("attention.sliding_window"):
        return [False] * layers
    if isinstance(header.value(key), np.ndarray):
        return list(map(bool, header.by_layer(key, layers)))
    period = header.number(key) or _WINDOW_PERIODS.get(header.architecture, 1)
    return [layer % period < period - 1 for layer in range(layers)]


def _recurrent(header: Header, layers: int, heads: int) -> Recurrent:
    number, width = header.number, header.number("embedding_length")
    state = partial(Recurrent, layers, snapshots=header.architecture in WITH_SNAPSHOTS)
    if head_size := number("wkv.head_size"):  # RWKV
        return state(width, head_size, 0, (number("token_shift_count") or 2) + 1)
    if kernel := number("shortconv.l_cache"):  # LFM2
        return state(width, 0, 0, kernel)
    if head_size := number("kda.head_dim"):  # Kimi
        return state(heads * head_size, head_size, heads, number("ssm.conv_kernel") or 4)
    keys = ("inner_size", "state_size", "group_count", "conv_kernel")
    return state(*(number(f"ssm.{key}") for key in keys))


def _experts(header: Header, layers: int) -> Experts | None:
    keys = ("expert_count", "expert_used_count", "expert_feed_forward_length")
    count, used, feed_forward = (max(header.by_layer(key, layers)) for key in keys)
    otherwise = max(header.by_layer("feed_forward_length", layers))
    return Experts(count, used, feed_forward or otherwise) if count and used else None
