"""Heads for the small targets. A target's MTP layers are made with it."""

from typing import Literal

from msgspec import structs

from localspec.models.generated.architectures import metadata_of, tensors_of
from localspec.models.generated.model import Generated, draw
from localspec.models.generated.targets import SHAPES, VOCABULARY, WIDTH, small_shape
from localspec.models.gguf.shape import Cache

TAPS = [1, 2, 3]
MASK, BLOCK, CANDIDATES = 1, 6, 5


def eagle() -> Generated:
    shape = small_shape(1, Cache(1, 1, 32))
    keys, sizes = metadata_of("llama", shape), tensors_of("llama", shape)
    keys |= {"target_layers": TAPS, "target_hidden_size": WIDTH}
    del sizes["token_embd"], sizes["output"]
    sizes |= {"fc": (len(TAPS) * WIDTH, WIDTH), "blk.0.attn_norm_2": (WIDTH,)}
    for name in (f"blk.0.attn_{part}" for part in "qkv"):  # They read a token beside a state.
        sizes[name] = (2 * WIDTH, sizes[name][1])
    return Generated("eagle3", keys, draw(sizes, 3))


def assistant() -> Generated:
    """The head is narrower than its gemma4 target, and has queries but no keys or values."""
    narrow, caches = 48, SHAPES["gemma4"].caches
    halved = [structs.replace(cache, layers=1) for cache in caches]
    shape = structs.replace(SHAPES["gemma4"], layers=2, width=narrow, caches=tuple(halved))
    keys = metadata_of("gemma4", shape) | {"embedding_length_out": WIDTH, "nextn_predict_layers": 2}
    sizes = tensors_of("gemma4", shape)
    sizes = {name: s for name, s in sizes.items() if "attn_k" not in name and "attn_v" not in name}
    del sizes["output"]
    sizes |= {"nextn.pre_projection": (2 * WIDTH, narrow), "nextn.post_projection": (narrow, WIDTH)}
    sizes |= {f"blk.{layer}.layer_output_scale": (1,) for layer in range(2)}
    weights = draw(sizes, 1)
    weights["token_embd"] /= 3
    return Generated("gemma4-assistant", keys, weights)


def dflash(version: Literal[1, 2, "dspark"] = 1, *, mrope: bool = False) -> Generated:
    shape = small_shape(2, Cache(2, 1, 32))
    keys, sizes = metadata_of("qwen3", shape), tensors_of("qwen3", shape)
    keys |= {"target_layers": TAPS[::-1], "block_size": BLOCK}
    del sizes["token_embd"], sizes["output"]
    sizes |= {"fc": (len(TAPS) * WIDTH, WIDTH), "enc.output_norm": (WIDTH,)}
    if mrope:
        keys["rope.dimension_sections"] = [16, 0, 0, 0]
    if version == 2:
        keys |= {"conv_kernel_size": 2, "conv_group_size": 16}
        keys |= {"selector_rank": 8, "selector_top_k": CANDIDATES}
        sizes |= {f"selector_{name}": (8, VOCABULARY) for name in ("predecessor", "successor")}
        sizes["selector_hidden"] = (WIDTH, 8)
        for prefix in (f"blk.{n}.{part}" for n in range(2) for part in ("attn", "ffn")):
            sizes[f"{prefix}_conv_base"] = (WIDTH, 2, 2)
            sizes[f"{prefix}_conv_proj"] = (WIDTH, 2 * 2 * WIDTH // 16)
    if version == "dspark":
        sizes |= {"markov_w1": (8, VOCABULARY), "markov_w2": (8, VOCABULARY)}
        sizes["conf_proj"] = (WIDTH + 8, 1)
    return Generated("dflash", keys, draw(sizes, 2), mask=MASK)
