"""From a GGUF header to a shape, following llama.cpp's reading of the same keys."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from localspec.models.architectures import WITH_SNAPSHOTS
from localspec.models.header import Header, Tensor
from localspec.models.shape import Cache, Experts, Recurrent, Shape

# Every so many layers, one attends in full. These headers may leave that unsaid. Any other that
# does is counted with a full cache throughout, which errs on the safe side.
_WINDOW_PERIODS = {"gemma2": 2, "gpt-oss": 2, "cohere2": 4, "olmo2": 4, "gemma3n": 5, "gemma3": 6}
_RECURRENT_TENSOR = re.compile(r"blk\.(\d+)\.(ssm_|shortconv|time_mix)")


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
    state = _state_sizes(header, layers, heads)
    return replace(state, snapshots=header.architecture in WITH_SNAPSHOTS)


def _state_sizes(header: Header, layers: int, heads: int) -> Recurrent:
    number, width = header.number, header.number("embedding_length")
    if head_size := number("wkv.head_size"):  # RWKV
        return Recurrent(layers, width, head_size, 0, (number("token_shift_count") or 2) + 1)
    if kernel := number("shortconv.l_cache"):  # LFM2
        return Recurrent(layers, width, 0, 0, kernel)
    if head_size := number("kda.head_dim"):  # Kimi
        return Recurrent(
            layers, heads * head_size, head_size, heads, number("ssm.conv_kernel") or 4
        )
    keys = ("inner_size", "state_size", "group_count", "conv_kernel")
    inner_size, state_size, groups, kernel = (number(f"ssm.{key}") for key in keys)
    return Recurrent(layers, inner_size, state_size, groups, kernel)


def _experts(header: Header, layers: int) -> Experts | None:
    count, used, feed_forward, otherwise = (
        max(header.by_layer(key, layers))
        for key in (
            "expert_count",
            "expert_used_count",
            "expert_feed_forward_length",
            "feed_forward_length",
        )
    )
    return Experts(count, used, feed_forward or otherwise) if count and used else None
