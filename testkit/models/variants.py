"""Variants of the generated models that only tests need: sidecars, checkpoints and edited files."""

import json
import os

import numpy as np
from msgspec import structs

from localspec.models.generated.architectures import metadata_of
from localspec.models.generated.heads import TAPS
from localspec.models.generated.model import EPSILON, Generated, draw
from localspec.models.generated.targets import VOCABULARY, WIDTH, small_shape
from localspec.models.gguf.header import read_header
from localspec.models.gguf.shape import Cache


def split_off_mtp(model):
    """(the model without its MTP layers, their sidecar)"""
    trunk = model.keys["block_count"] - model.keys["nextn_predict_layers"]
    layer = {name: int(name.split(".")[1]) for name in model.weights if name.startswith("blk.")}
    bare = model.changed(
        {"block_count": trunk, "nextn_predict_layers": None},
        {name: None for name, number in layer.items() if number >= trunk},
    )
    return bare, model.changed(weights={name: None for name, n in layer.items() if n < trunk})


_EAGLE_NAMES = {
    "fc": "fc", "input_norm": "enc.output_norm", "norm": "output_norm", "lm_head": "output",
    "embed_tokens": "token_embd", "L.input_layernorm": "attn_norm", "L.hidden_norm": "attn_norm_2",
    "L.post_attention_layernorm": "ffn_norm", "L.self_attn.o_proj": "attn_output",
    **{f"L.self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"L.mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}  # fmt: skip


class Eagle:
    """A checkpoint's configuration and tensors. "L." stands for the prefix of its one layer."""

    def __init__(self, *, width=WIDTH, scored=None, **flags):
        self.flags, self.width = flags, width
        self.layer = {"hidden_size": width, "intermediate_size": 96, "num_hidden_layers": 1}
        self.layer |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
        self.layer |= {"vocab_size": VOCABULARY, "rms_norm_eps": EPSILON, "rope_theta": 500.0}
        sizes = {name: (width,) for name in _EAGLE_NAMES if name.endswith("norm")}
        sizes |= {"fc": (3 * WIDTH, width), "input_norm": (3 * WIDTH,)}
        sizes |= {
            f"L.self_attn.{p}_proj": (2 * width, n)
            for p, n in zip("qkv", (128, 64, 64), strict=True)
        }
        sizes |= {"L.self_attn.o_proj": (128, width), "L.mlp.down_proj": (96, width)}
        sizes |= {f"L.mlp.{part}_proj": (width, 96) for part in ("gate", "up")}
        if not flags.get("norm_before_fc"):
            del sizes["input_norm"]
        if flags.get("fc_norm"):
            sizes |= {f"fc_norm.{tap}": (WIDTH,) for tap in range(3)}
        if width != WIDTH:
            sizes["embed_tokens"] = (width, VOCABULARY)
        if scored:
            sizes["lm_head"] = (width, scored)
        self.weights = draw(sizes, 3)
        self.ids = np.arange(VOCABULARY)
        if scored:
            self.weights["lm_head"] *= 3
            self.ids = np.sort(np.random.default_rng(4).choice(self.ids[3:], scored, replace=False))

    def as_gguf(self):
        """As llama.cpp's converter would write it, which knows only EAGLE-3."""
        weights = {}
        for name, values in self.weights.items():
            if name.endswith(("q_proj", "k_proj")):
                within = np.arange(32).reshape(2, 16).T.ravel()
                values = values[(np.arange(0, len(values), 32)[:, None] + within).ravel()]
            prefix = "blk.0." if name.startswith("L.") else ""
            weights[prefix + _EAGLE_NAMES[name]] = values
        if "lm_head" in self.weights:
            weights["d2t"] = self.ids.astype(np.int64)
        keys = metadata_of("llama", structs.replace(small_shape(1, Cache(1, 2, 32)), heads=4))
        keys |= {"embedding_length": self.width, "rope.freq_base": 500.0, "context_length": 64}
        keys |= {"target_layers": TAPS, "target_hidden_size": WIDTH, **self.flags}
        return Generated("eagle3", keys, weights)

    def files(self, layout="original", dtype="F32"):
        """By name, as a repository holds them."""
        config = {"draft_vocab_size": len(self.ids), **self.flags}
        taps = "eagle_aux_hidden_state_layer_ids"
        if layout == "speculators":
            config |= {"speculators_model_type": "eagle3", "target_hidden_size": None, taps: TAPS}
            config["transformer_layer_config"] = self.layer
        elif layout == "specforge":
            config |= self.layer | {"eagle_config": {taps: [tap - 1 for tap in TAPS]}}
        else:
            config |= self.layer
        outer, inner = {
            "original": ("", "midlayer."),
            "specforge": ("model.", "midlayer."),
            "speculators": ("", "layers.0."),
        }[layout]
        tensors = {
            f"{name.replace('L.', inner) if 'L.' in name else outer + name}.weight": values
            for name, values in self.weights.items()
        }
        tensors["d2t"] = (self.ids - np.arange(len(self.ids))).astype(np.int64)
        tensors["t2d"] = np.isin(np.arange(VOCABULARY), self.ids)
        return {
            "config.json": json.dumps(config, indent=1).encode(),
            "model.safetensors": safetensors_file(tensors, dtype),
        }

    def write(self, folder, *how):
        folder.mkdir(exist_ok=True)
        for name, content in self.files(*how).items():
            (folder / name).write_bytes(content)
        return folder


def safetensors_file(tensors, float_type):
    records, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        dtype = {"i": "I64", "b": "BOOL", "f": float_type}[values.dtype.kind]
        if dtype == "BF16":
            values = ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
        span = [len(data), len(data) + values.nbytes]
        records[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": span}
        data += values.tobytes()
    header = json.dumps(records).encode()
    return len(header).to_bytes(8, "little") + header + data


def change_attention(path):
    """Negate one layer's values in place. The size, the date and the fingerprint all stay."""
    before, header = path.stat(), read_header(path)
    tensor = next(each for each in header.tensors if each.name == "blk.1.attn_v.weight")
    values = np.memmap(path, np.float32, "r+", header.data_start + tensor.offset, tensor.elements)
    values *= -1
    del values
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_header(path).fingerprint == header.fingerprint
    return path
