"""Small targets of real architectures."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from localspec.models.generated.architectures import Sizes, full_name, metadata_of, tensors_of
from localspec.models.generated.model import Generated, draw
from localspec.models.generated.tokenizer import TOKENS, tokens_of
from localspec.models.gguf.shape import Cache, Experts, Recurrent, Shape
from localspec.models.gguf.writer import planned, quantized, stored_type

WIDTH, HEAD_SIZE, WINDOW, VOCABULARY = 64, 64, 24, len(TOKENS)


def small_shape(layers: int, *caches: Cache, **more: Any) -> Shape:
    return Shape(1, layers, WIDTH, 2, VOCABULARY, 4096, caches, feed_forward=96, **more)


def wide_shape(layers: int, *caches: Cache, **more: Any) -> Shape:
    """The model's rows are whole blocks of every weight type."""
    return Shape(1, layers, 256, 4, VOCABULARY, 4096, caches, feed_forward=512, **more)


_STATE, _EXPERTS = Recurrent(3, 64, 32, 2, 4), Experts(4, 4, 32)  # With all used, none can flip.
SHAPES = {
    "llama": small_shape(6, Cache(6, 1, HEAD_SIZE)),
    "qwen2": small_shape(6, Cache(6, 1, HEAD_SIZE)),
    "hy_v3": small_shape(2, Cache(2, 1, HEAD_SIZE)),
    "qwen35": small_shape(4, Cache(1, 1, HEAD_SIZE), recurrent=_STATE),
    "qwen35moe": small_shape(4, Cache(1, 1, HEAD_SIZE), recurrent=_STATE, experts=_EXPERTS),
    "qwen3next": small_shape(4, Cache(1, 1, HEAD_SIZE), recurrent=_STATE, experts=_EXPERTS),
    "gemma4": small_shape(4, Cache(2, 1, HEAD_SIZE), Cache(2, 2, 32, window=WINDOW)),
    "gpt-oss": small_shape(
        4, Cache(2, 1, HEAD_SIZE), Cache(2, 1, HEAD_SIZE, window=WINDOW), experts=_EXPERTS
    ),
}


def header_of(architecture: str, shape: Shape, mtp_layers: int = 0) -> tuple[Generated, Sizes]:
    """Return a target that lacks its weights, and their sizes."""
    keys, sizes = metadata_of(architecture, shape), tensors_of(architecture, shape)
    last = f"blk.{shape.layers - 1}."
    block = {name.removeprefix(last): s for name, s in sizes.items() if name.startswith(last)}
    block |= {f"nextn.{name}": (shape.width,) for name in ("enorm", "hnorm", "shared_head_norm")}
    block["nextn.eh_proj"] = (2 * shape.width, shape.width)
    for layer in range(shape.layers, shape.layers + mtp_layers):
        sizes |= {f"blk.{layer}.{name}": each for name, each in block.items()}
    if mtp_layers:
        keys |= {"block_count": shape.layers + mtp_layers, "nextn_predict_layers": mtp_layers}
    if architecture == "hy_v3":
        keys["expert_feed_forward_length"] = 32
    return Generated(architecture, keys, {}, tokens_of(shape.vocabulary)), sizes


def target(
    architecture: str,
    *,
    mtp_layers: int = 0,
    seed: int = 0,
    context: float = 1.0,
    shape: Shape | None = None,
) -> Generated:
    """`context` scales what the layers add to a token's embedding."""
    shape = shape or SHAPES[architecture]
    model, sizes = header_of(architecture, shape, mtp_layers)
    weights = draw(sizes, seed, context=context)
    for name, values in weights.items():
        if name.endswith("eh_proj"):  # An MTP layer passes the token's embedding on.
            weights[name] = context * values + np.eye(*values.shape, dtype=np.float32)
    return model.changed(weights=weights)


def write_large_target(path: Path) -> Path:
    """The file has the size of a 0.3B model in Q4_0. One row fills each matrix."""
    shape = Shape(0.3, 24, 1024, 16, VOCABULARY, 4096, (Cache(24, 4, 64),), feed_forward=3072)
    (model, tensors), plan = header_of("llama", shape), []
    for name, sizes in tensors.items():
        kind = stored_type("Q4_0", sizes[::-1])
        row = quantized(draw({"row": sizes[:1]}, 0)["row"], kind)
        make = partial(np.tile, row, math.prod(sizes[1:]))
        plan.append(planned(full_name(name), kind, sizes[::-1], make))
    return model.write_planned(path, plan)
