"""Tiny projectors with random weights, for the generated models, and pictures to give them."""

import base64
import io

import numpy as np
from PIL import Image

from localspec.models.gguf.writer import planned, write_gguf

WIDTH, PATCH = 32, 8
QWEN, GEMMA = "qwen2vl_merger", "gemma3"  # One needs M-RoPE, and the other is not causal.


def write_projector(path, kind=GEMMA, *, text_width=64, side=64):
    """Gemma's makes (side / 16)² rows of any image, and Qwen's one for every 16 by 16 pixels."""
    sizes = {"v.patch_embd.weight": (WIDTH, 3, PATCH, PATCH)}
    for name in ("attn_q", "attn_k", "attn_v", "attn_out"):
        sizes |= {f"v.blk.0.{name}.weight": (WIDTH, WIDTH), f"v.blk.0.{name}.bias": (WIDTH,)}
    sizes |= {
        "v.blk.0.ffn_up.weight": (2 * WIDTH, WIDTH),
        "v.blk.0.ffn_down.weight": (WIDTH, 2 * WIDTH),
    }
    sizes |= {"v.blk.0.ln1.weight": (WIDTH,), "v.blk.0.ln2.weight": (WIDTH,)}
    if kind == QWEN:
        sizes |= {"v.patch_embd.weight.1": sizes["v.patch_embd.weight"]}
        sizes |= {"mm.0.weight": (WIDTH, 4 * WIDTH), "mm.0.bias": (WIDTH,)}
        sizes |= {"mm.2.weight": (text_width, WIDTH), "mm.2.bias": (text_width,)}
    else:
        sizes |= {"v.position_embd.weight": ((side // PATCH) ** 2, WIDTH)}
        sizes |= {
            "mm.input_projection.weight": (WIDTH, text_width),
            "mm.soft_emb_norm.weight": (WIDTH,),
        }
    vision = {"image_size": side, "patch_size": PATCH, "embedding_length": WIDTH, "block_count": 1}
    vision |= {"feed_forward_length": 2 * WIDTH, "projection_dim": text_width}
    vision |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-6}
    vision |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "projector.scale_factor": 2}
    metadata = {f"clip.vision.{key}": value for key, value in vision.items()}
    metadata |= {
        "clip.projector_type": kind,
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
    }
    random = np.random.default_rng(0)

    def draw(shape):
        values = random.normal(len(shape) == 1, np.prod(shape[1:]) ** -0.5, shape)
        return lambda: values.astype(np.float32)

    write_gguf(path, "clip", metadata, [planned(n, "F32", s, draw(s)) for n, s in sizes.items()])
    return path


def picture(seed=0, size=(96, 64), kind="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return encoded(Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST), kind)


def encoded(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def in_base64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{in_base64(data)}"
