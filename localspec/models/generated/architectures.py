"""The metadata and the tensors that llama.cpp expects of an architecture, for a given shape."""

from typing import Any

from localspec.models.gguf.shape import Cache, Shape

HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")
Sizes = dict[str, tuple[int, ...]]
"""These are by a tensor's name without ".weight", and have the innermost size first."""


def full_name(tensor: str) -> str:
    is_whole = tensor.endswith((".bias", ".scale", "ssm_a", "_base", "d2t"))
    return tensor if is_whole else f"{tensor}.weight"


def _cache_of(shape: Shape, layer: int) -> Cache | None:
    """Return None for a recurrent layer."""
    full, *sliding = shape.caches
    period = sum(cache.layers for cache in shape.caches) // full.layers
    if shape.recurrent:
        return None if (layer + 1) % (shape.layers // full.layers) else full
    return sliding[0] if sliding and (layer + 1) % period else full


def metadata_of(architecture: str, shape: Shape) -> dict[str, Any]:
    full, *sliding = shape.caches
    keys: dict[str, Any] = {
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
        caches = [_cache_of(shape, layer) or full for layer in range(shape.layers)]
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


def tensors_of(architecture: str, shape: Shape) -> Sizes:
    width, extra = shape.width, shape.per_layer_width
    tensors: Sizes = {"token_embd": (width, shape.vocabulary), "output_norm": (width,)}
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
        block: Sizes = dict.fromkeys(_norms(architecture, shape), (width,))
        block |= _attention(architecture, shape, cache) if cache else _state(architecture, shape)
        block |= _feed_forward(architecture, shape)
        if extra:
            block |= {"inp_gate": (width, extra), "proj": (extra, width), "post_norm": (width,)}
        tensors |= {f"blk.{layer}.{name}": sizes for name, sizes in block.items()}
    return tensors


def _norms(architecture: str, shape: Shape) -> list[str]:
    if architecture in (*HYBRIDS, "gpt-oss"):
        return ["attn_norm", "post_attention_norm"]
    names = ["attn_norm", "ffn_norm"]
    if architecture.startswith("gemma"):
        names += ["post_attention_norm", "post_ffw_norm"]
    if architecture == "gemma4" and shape.experts:
        names += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "ffn_gate_inp.scale"]
    return names


def _attention(architecture: str, shape: Shape, cache: Cache) -> Sizes:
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
    block: Sizes = {"attn_q": (width, queries * (2 if architecture in HYBRIDS else 1))}
    block |= {"attn_k": (width, keys), "attn_v": (width, keys), "attn_output": (queries, width)}
    if architecture.startswith(("qwen3", "gemma", "hy_v3")):
        block |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (cache.head_size,))
    if architecture == "gpt-oss":
        block |= {"attn_sinks": (heads,), "attn_output.bias": (width,)}
    return block


def _state(architecture: str, shape: Shape) -> Sizes:
    width, state = shape.width, shape.recurrent
    assert state is not None
    heads = state.inner_size // state.state_size
    block: Sizes = {"attn_qkv": (width, state.channels), "attn_gate": (width, state.inner_size)}
    block |= {"ssm_conv1d": (state.conv_kernel, state.channels), "ssm_norm": (state.state_size,)}
    block |= {"ssm_dt.bias": (heads,), "ssm_a": (heads,), "ssm_out": (state.inner_size, width)}
    if architecture == "qwen3next":
        return block | {"ssm_ba": (width, 2 * heads)}
    return block | {"ssm_beta": (width, heads), "ssm_alpha": (width, heads)}


def _feed_forward(architecture: str, shape: Shape) -> Sizes:
    width, experts = shape.width, shape.experts

    def matrices(suffix: str, inner: int, *count: int) -> Sizes:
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
