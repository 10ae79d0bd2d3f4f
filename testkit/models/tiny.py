"""Tiny GGUF models with random weights, which real llama.cpp runs in microseconds."""

import gguf
import numpy as np

from localspec.models.chatml import CHATML
from localspec.models.generated.tokenizer import CONTROLS, TOKENS, tokenizer_metadata
from localspec.models.gguf.writer import add_metadata

WIDTH = 64


def write_tiny_model(
    path,
    *,
    tokens=TOKENS,
    architecture="llama",
    template=CHATML,
    metadata=(),
    shard_tensors=0,
    user_defined=(),
    sampling=(),
):
    """Each token has the same weights under any id. It writes lower-case letters, for ever."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_tensors)
    numbers = {"block_count": 1, "context_length": 1024, "embedding_length": WIDTH}
    numbers |= {"feed_forward_length": WIDTH, "attention.head_count": 2}
    if architecture == "mamba":
        numbers |= {"ssm.conv_kernel": 4, "ssm.inner_size": 2 * WIDTH, "ssm.state_size": 16}
        numbers |= {"ssm.time_step_rank": 4, "attention.head_count": 0}
    for key, value in (numbers | dict(metadata)).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    add_metadata(writer, _tokenizer(tokens, user_defined))
    for key, value in dict(sampling).items():
        writer.add_key_value(f"general.sampling.{key}", value, gguf.GGUFValueType.get_type(value))
    if template:
        writer.add_chat_template(template)

    random = np.random.default_rng(0)

    def weights(*shape):
        return random.normal(0, 0.2, shape).astype(np.float32)

    rows = [TOKENS.index(token) if token in TOKENS else 0 for token in tokens]
    embeddings, output = weights(len(TOKENS), WIDTH), 3 * weights(len(TOKENS), WIDTH)
    output[[not (token.isascii() and token.isalpha() and token.islower()) for token in TOKENS]] = 0
    tensors = {"token_embd.weight": embeddings[rows], "output.weight": output[rows]}
    tensors |= {
        f"{name}_norm.weight": np.ones(WIDTH, np.float32) for name in ("output", "blk.0.attn")
    }
    tensors |= (_mamba_block if architecture == "mamba" else _llama_block)(weights)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _tokenizer(tokens, user_defined):
    metadata = tokenizer_metadata(tokens)
    kinds = metadata["tokenizer.ggml.token_type"]
    for number, token in enumerate(tokens):
        if "[PAD" in token:
            kinds[number] = gguf.TokenType.UNUSED
        elif token in user_defined and token not in CONTROLS:
            kinds[number] = gguf.TokenType.USER_DEFINED
    return metadata


def _llama_block(weights):
    names = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    matrices = {f"blk.0.{name}.weight": weights(WIDTH, WIDTH) for name in names}
    return matrices | {"blk.0.ffn_norm.weight": np.ones(WIDTH, np.float32)}


def _mamba_block(weights):
    inner = 2 * WIDTH
    return {
        "blk.0.ssm_in.weight": weights(2 * inner, WIDTH),
        "blk.0.ssm_conv1d.weight": weights(inner, 4),
        "blk.0.ssm_conv1d.bias": weights(inner),
        "blk.0.ssm_x.weight": weights(4 + 2 * 16, inner),
        "blk.0.ssm_dt.weight": weights(inner, 4),
        "blk.0.ssm_dt.bias": weights(inner),
        "blk.0.ssm_a": -abs(weights(inner, 16)),
        "blk.0.ssm_d": weights(inner),
        "blk.0.ssm_out.weight": weights(WIDTH, inner),
    }


def edited(source, path, old, new):
    """A copy with other bytes, as many, at their first place."""
    content = source.read_bytes()
    assert old in content and len(old) == len(new)
    path.write_bytes(content.replace(old, new, 1))
    return path
