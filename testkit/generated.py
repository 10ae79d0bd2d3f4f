"""Small targets of real architectures and heads for them, with weights that tests can read."""

import json
import os
from dataclasses import dataclass, field, replace

import gguf
import numpy as np
from msgspec import structs

from localspec.chat.template import CHATML
from localspec.models.gguf.header import read_header
from localspec.models.gguf.shape import Cache, Experts, Recurrent, Shape
from testkit.skeleton import full_name, metadata_of, tensors_of
from testkit.tiny import CONTROLS, TOKENS, add_tokenizer

WIDTH, HEAD_SIZE, WINDOW, VOCABULARY = 64, 64, 24, len(TOKENS)
EPSILON = 1e-5
TAPS = [1, 2, 3]
MASK, BLOCK, CANDIDATES = 1, 6, 5


def _shape(layers, *caches, **more):
    return Shape(1, layers, WIDTH, 2, VOCABULARY, 4096, caches, feed_forward=96, **more)


_STATE, _EXPERTS = Recurrent(3, 64, 32, 2, 4), Experts(4, 4, 32)  # With all used, none can flip.
SHAPES = {
    "llama": _shape(6, Cache(6, 1, HEAD_SIZE)),
    "qwen2": _shape(6, Cache(6, 1, HEAD_SIZE)),
    "hy_v3": _shape(2, Cache(2, 1, HEAD_SIZE)),
    "qwen35": _shape(4, Cache(1, 1, HEAD_SIZE), recurrent=_STATE),
    "qwen35moe": _shape(4, Cache(1, 1, HEAD_SIZE), recurrent=_STATE, experts=_EXPERTS),
    "qwen3next": _shape(4, Cache(1, 1, HEAD_SIZE), recurrent=_STATE, experts=_EXPERTS),
    "gemma4": _shape(4, Cache(2, 1, HEAD_SIZE), Cache(2, 2, 32, window=WINDOW)),
    "gpt-oss": _shape(
        4, Cache(2, 1, HEAD_SIZE), Cache(2, 1, HEAD_SIZE, window=WINDOW), experts=_EXPERTS
    ),
}


@dataclass(frozen=True)
class Generated:
    architecture: str
    keys: dict
    weights: dict
    """By name without ".weight", and with the innermost size last."""
    tokens: list = field(default_factory=lambda: TOKENS)
    mask: int | None = None

    def changed(self, keys=(), weights=(), **fields):
        """A value of None removes the key or tensor."""
        keys, weights = (
            {name: value for name, value in (old | dict(new)).items() if value is not None}
            for old, new in ((self.keys, keys), (self.weights, weights))
        )
        return replace(self, keys=keys, weights=weights, **fields)

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        adders = {list: writer.add_array, bool: writer.add_bool, float: writer.add_float32}
        for key, value in self.keys.items():
            key = key if key.startswith("lilicorr") else f"{self.architecture}.{key}"
            adders.get(type(value), writer.add_uint32)(key, value)
        writer.add_layer_norm_rms_eps(EPSILON)
        writer.add_chat_template(CHATML)
        add_tokenizer(writer, self.tokens)
        if self.mask is not None:
            writer.add_mask_token_id(self.mask)
        for name, values in self.weights.items():
            writer.add_tensor(full_name(name), values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def draw(sizes, seed, *, context=1.0):
    """`sizes` have the innermost first. With no `context`, a token depends only on the last."""
    random, weights = np.random.default_rng(seed), {}
    for name, shape in sizes.items():
        values = random.normal(0, 1, shape[::-1])
        if "norm" in name or name.endswith(("output_scale", "rope_freqs")):
            values = 1 + 0.2 * context * values.clip(-2, 2)
        elif name.endswith("ssm_a"):
            values = -0.1 * abs(values)
        elif name == "output":
            values *= 3 / np.sqrt(shape[0])
            values[: len(CONTROLS)] = 0  # A reply never ends.
        elif name != "token_embd":
            values /= np.sqrt(shape[0])
        if any(part in name for part in ("attn_output", "ffn_down", "ssm_out")):
            values *= context
        if name.endswith("attn_q_norm"):  # Gemma does not scale its scores.
            values *= 0.4
        weights[name] = values.astype(np.float32)
    return weights


def wide_shape(layers, *caches, **more):
    """Its rows are whole blocks of every weight type."""
    return Shape(1, layers, 256, 4, VOCABULARY, 4096, caches, feed_forward=512, **more)


def target(architecture, *, mtp_layers=0, seed=0, context=1.0, shape=None):
    shape = shape or SHAPES[architecture]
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
    weights = draw(sizes, seed, context=context)
    for name in (name for name in weights if name.endswith("eh_proj")):
        weights[name] = context * weights[name] + np.eye(*weights[name].shape, dtype=np.float32)
    words = (f"word{n}" for n in range(VOCABULARY, shape.vocabulary))
    return Generated(architecture, keys, weights, [*TOKENS, *words])


def split_off_mtp(model):
    """(the model without its MTP layers, their sidecar)"""
    trunk = model.keys["block_count"] - model.keys["nextn_predict_layers"]
    layer = {name: int(name.split(".")[1]) for name in model.weights if name.startswith("blk.")}
    bare = model.changed(
        {"block_count": trunk, "nextn_predict_layers": None},
        {name: None for name, number in layer.items() if number >= trunk},
    )
    return bare, model.changed(weights={name: None for name, n in layer.items() if n < trunk})


def assistant():
    """For the gemma4 target: narrower, with queries but no keys or values."""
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


def dflash(version=1, *, window=False, mrope=False, from_anchor=None):
    shape = _shape(2, Cache(2, 1, 32))
    keys, sizes = metadata_of("qwen3", shape), tensors_of("qwen3", shape)
    keys |= {"target_layers": TAPS[::-1], "block_size": BLOCK}
    del sizes["token_embd"], sizes["output"]
    sizes |= {"fc": (len(TAPS) * WIDTH, WIDTH), "enc.output_norm": (WIDTH,)}
    if window:
        keys |= {"attention.sliding_window": WINDOW}
        keys |= {"attention.sliding_window_pattern": [True, False]}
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
        keys |= {} if from_anchor is None else {"sample_from_anchor": from_anchor}
    return Generated("dflash", keys, draw(sizes, 2), mask=MASK)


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
            weights["blk.0." * name.startswith("L.") + _EAGLE_NAMES[name]] = values
        if "lm_head" in self.weights:
            weights["d2t"] = self.ids.astype(np.int64)
        keys = metadata_of("llama", structs.replace(_shape(1, Cache(1, 2, 32)), heads=4))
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
