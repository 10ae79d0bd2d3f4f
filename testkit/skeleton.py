"""GGUF files of real architectures, from a shape: a header and a hole, or small random weights."""

import math
import os

import gguf
import numpy as np
import pytest

from localspec.chat.template import CHATML
from testkit.tiny import TOKENS, add_tokenizer
from testkit.weight_types import WEIGHT_TYPES

# By the start of a catalog name; the first match counts.
ARCHITECTURES = {
    "qwen3-coder-next": "qwen3next",
    "qwen3.": "qwen35",
    "qwen3": "qwen3",
    "qwen2": "qwen2",
    "gemma-4": "gemma4",
    "gemma-3": "gemma3",
    "gpt-oss": "gpt-oss",
    "": "llama",
}
HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")


def architecture_of(entry):
    name = next(name for start, name in ARCHITECTURES.items() if entry.name.startswith(start))
    return f"{name}moe" if entry.shape.experts and name in ("qwen3", "qwen35") else name


def write_skeleton(path, architecture, shape, *, random_weights=False, weight_type=None):
    """With a `weight_type`, the matrices are of that type, and the hole is filled at random."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata_of(architecture, shape).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(
            f"{architecture}.{key}", value
        )
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(CHATML)
    add_tokenizer(writer, [*TOKENS, *(f"word{n}" for n in range(len(TOKENS), shape.vocabulary))])

    random, hole, planned = np.random.default_rng(0), 0, []
    for name, sizes in tensors_of(architecture, shape).items():  # with the innermost size first
        name = full_name(name)
        if random_weights:
            values = random.normal("norm" in name, 0.2, sizes[::-1])
            writer.add_tensor(name, values.astype(np.float32))
            continue
        is_matrix = len(sizes) > 1 and name.endswith("weight") and sizes[0] % 32 == 0
        is_quantized = is_matrix and "gate_inp" not in name
        kind = WEIGHT_TYPES[(weight_type or "Q8_0") if is_quantized else "F32"]
        size = kind.bytes_for(math.prod(sizes))
        writer.add_tensor_info(name, sizes[::-1], np.dtype(np.float32), size, kind.number)
        planned.append((name, kind, sizes))
        hole += 0 if weight_type else size + -size % 32
    if hole > 2**28 and os.name == "nt":
        pytest.skip("needs sparse files: on Windows the holes would fill the disk")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file() if random_weights else writer.write_ti_data_to_file()
    for name, kind, sizes in planned if weight_type else ():
        writer.write_tensor_data(_random_tensor(random, name, kind, sizes))
    writer.close()
    if hole:
        os.truncate(path, path.stat().st_size + hole + 32)
    return path


def _random_tensor(random, name, kind, sizes):
    count, spread = math.prod(sizes), sizes[0] ** -0.5
    if len(sizes) > 1 and count % 256 == 0:
        return kind.draw(random, count, spread)
    mean = 1 if "norm" in name else -1 if name.endswith("ssm_a") else 0  # A state must decay.
    return random.normal(mean, 0.1, count).astype(np.float32)


def full_name(tensor):
    is_whole = tensor.endswith((".bias", ".scale", "ssm_a", "_base", "d2t"))
    return tensor if is_whole else f"{tensor}.weight"


def _cache_of(shape, layer):
    """None for a recurrent layer."""
    full, *sliding = shape.caches
    period = sum(cache.layers for cache in shape.caches) // full.layers
    if shape.recurrent:
        return None if (layer + 1) % (shape.layers // full.layers) else full
    return sliding[0] if sliding and (layer + 1) % period else full


def metadata_of(architecture, shape):
    full, *sliding = shape.caches
    keys = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": int(full.kv_heads),
        "attention.key_length": full.head_size,
        "attention.value_length": full.head_size,
    }
    if sliding:
        keys["attention.sliding_window"] = sliding[0].window
    if experts := shape.experts:
        keys |= {"expert_count": experts.count, "expert_used_count": experts.used}
        keys["expert_feed_forward_length"] = experts.feed_forward
        keys["expert_shared_feed_forward_length"] = experts.feed_forward
    if state := shape.recurrent:
        keys |= {"ssm.conv_kernel": state.conv_kernel, "ssm.inner_size": state.inner_size}
        keys |= {"ssm.state_size": state.state_size, "ssm.group_count": state.groups}
        keys["ssm.time_step_rank"] = state.inner_size // state.state_size
        keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    if architecture == "gemma4":
        caches = [_cache_of(shape, layer) for layer in range(shape.layers)]
        keys["attention.sliding_window_pattern"] = [bool(cache.window) for cache in caches]
        keys["attention.head_count_kv"] = [int(cache.kv_heads) for cache in caches]
        keys["attention.shared_kv_layers"] = shape.layers - full.layers - sliding[0].layers
        keys["embedding_length_per_layer_input"] = shape.per_layer_width
        keys["rope.dimension_count_swa"] = sliding[0].head_size
        keys |= {f"attention.{part}_length_swa": sliding[0].head_size for part in ("key", "value")}
    if architecture == "deepseek2":
        keys |= {"attention.value_length": 512, "attention.kv_lora_rank": 512}
        keys |= {"attention.key_length_mla": 256, "attention.value_length_mla": 256}
        keys |= {"attention.q_lora_rank": 768, "rope.dimension_count": 64, "expert_shared_count": 1}
    return keys


def tensors_of(architecture, shape):
    width, extra = shape.width, shape.per_layer_width
    tensors = {"token_embd": (width, shape.vocabulary), "output_norm": (width,)}
    if not shape.tied:
        tensors["output"] = (width, shape.vocabulary)
    if architecture == "gemma4":
        tensors["rope_freqs"] = (shape.caches[0].head_size // 2,)
    if extra:
        tensors["per_layer_token_embd"] = (extra * shape.layers, shape.vocabulary)
        tensors["per_layer_model_proj"] = (width, extra * shape.layers)
        tensors["per_layer_proj_norm"] = (extra,)
    for layer in range(shape.layers):
        cache = _cache_of(shape, layer)
        block = dict.fromkeys(_norms(architecture, shape), (width,))
        block |= _attention(architecture, shape, cache) if cache else _state(architecture, shape)
        block |= _feed_forward(architecture, shape)
        if extra:
            block |= {"inp_gate": (width, extra), "proj": (extra, width), "post_norm": (width,)}
        tensors |= {f"blk.{layer}.{name}": sizes for name, sizes in block.items()}
    return tensors


def _norms(architecture, shape):
    if architecture in (*HYBRIDS, "gpt-oss"):
        return ["attn_norm", "post_attention_norm"]
    names = ["attn_norm", "ffn_norm"]
    if architecture.startswith("gemma"):
        names += ["post_attention_norm", "post_ffw_norm"]
    if architecture == "gemma4" and shape.experts:
        names += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "ffn_gate_inp.scale"]
    return names


def _attention(architecture, shape, cache):
    width, heads = shape.width, shape.heads
    if architecture == "deepseek2":
        return {
            "attn_q_a": (width, 768),
            "attn_q_a_norm": (768,),
            "attn_q_b": (768, heads * 256),
            "attn_kv_a_mqa": (width, 576),
            "attn_kv_a_norm": (512,),
            "attn_k_b": (192, 512, heads),
            "attn_v_b": (512, 256, heads),
            "attn_output": (heads * 256, width),
        }
    queries, keys = heads * cache.head_size, int(cache.kv_heads) * cache.head_size
    block = {"attn_q": (width, queries * (2 if architecture in HYBRIDS else 1))}
    block |= {"attn_k": (width, keys), "attn_v": (width, keys), "attn_output": (queries, width)}
    if architecture.startswith(("qwen3", "gemma", "hy_v3")):
        block |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (cache.head_size,))
    if architecture == "gpt-oss":
        block |= {"attn_sinks": (heads,), "attn_output.bias": (width,)}
    return block


def _state(architecture, shape):
    width, state = shape.width, shape.recurrent
    heads = state.inner_size // state.state_size
    block = {"attn_qkv": (width, state.channels), "attn_gate": (width, state.inner_size)}
    block |= {"ssm_conv1d": (state.conv_kernel, state.channels), "ssm_norm": (state.state_size,)}
    block |= {"ssm_dt.bias": (heads,), "ssm_a": (heads,), "ssm_out": (state.inner_size, width)}
    if architecture == "qwen3next":
        return block | {"ssm_ba": (width, 2 * heads)}
    return block | {"ssm_beta": (width, heads), "ssm_alpha": (width, heads)}


def _feed_forward(architecture, shape):
    width, experts = shape.width, shape.experts

    def matrices(suffix, inner, *count):
        sizes = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
        return {f"ffn_{name}{suffix}": (*each, *count) for name, each in sizes.items()}

    block = matrices("", shape.feed_forward) if not experts or architecture == "gemma4" else {}
    if not experts:
        return block
    routed = matrices("_exps", experts.feed_forward, experts.count)
    routed["ffn_gate_inp"] = (width, experts.count)
    if architecture == "gpt-oss":
        block |= {f"{name}.bias": sizes[1:] for name, sizes in routed.items()}
    if architecture in (*HYBRIDS, "deepseek2"):
        block |= matrices("_shexp", experts.feed_forward)
    if architecture in HYBRIDS:
        block["ffn_gate_inp_shexp"] = (width,)
    return block | routed
