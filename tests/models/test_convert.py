"""Converted checkpoints against their publisher's files, and against their own forward pass."""

import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from localspec.errors import LocalspecError
from localspec.models.convert.llama import checkpoint_files, convert
from localspec.models.convert.safetensors import list_tensors
from localspec.reporting import Reporter
from testkit.models.reference import attend, causal, feed_forward, heads, rope
from testkit.models.variants import safetensors_file
from testkit.pairs import load_pair, published

TEXTS = [
    "Hello, world! It's 2026; we've paid $1,234.50 (or 12345678).",
    "def f(x):\n\tif x:\n        return {'a': [1, 2]}  # note\r\n\n\n",
    "  leading, double  and trailing spaces   ",
    "naïve café Ærø Straße 東京都 Привет مرحبا 👩‍👩‍👧 🦊",
    "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<|endoftext|>",
    Path(__file__).read_text(encoding="utf-8"),
]


@pytest.mark.parametrize("size", ["135M", "360M"])
def test_the_tokenizer_and_template_agree_with_the_publishers(smollm2, size):
    theirs = Tokenizer.from_file(str(published("tokenizer.json", size))).compile()
    config = json.loads(published("tokenizer_config.json", size).read_bytes())
    with load_pair(smollm2(size, "F16")) as pair:
        ours = pair.vocabulary
        for text in TEXTS:
            tokens = ours.tokenize(text, parse_control=True)
            assert tokens == list(theirs.encode(text).ids)
            assert b"".join(map(ours.piece, tokens)).decode() == text
        assert ours.spelling(ours.eos) == config["eos_token"]
        assert pair.target.chat_template == config["chat_template"]


def reference_logits(tokens, find=published):
    """The checkpoint's forward pass, in its own layout: RoPE rotates the halves of a head."""
    config = json.loads(find("config.json").read_bytes())
    tensors = list_tensors(find("model.safetensors"))
    size = config["hidden_size"] // config["num_attention_heads"]
    positions = np.arange(len(tokens))

    def weight(name):
        return tensors[f"model.{name}.weight"].as_float32()

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weight(name)

    x = weight("embed_tokens")[tokens]
    rope_layers = config.get("no_rope_layers", [1] * config["num_hidden_layers"])
    for number, has_rope in enumerate(rope_layers):
        layer = f"layers.{number}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(h @ weight(f"{layer}.self_attn.{n}_proj").T, size) for n in "qkv")
        if has_rope:
            q, k = (rope(each, positions, config["rope_theta"]) for each in (q, k))
        x = x + attend(q, k, v, causal(len(x))) @ weight(f"{layer}.self_attn.o_proj").T
        mlp = {f"ffn_{n}": weight(f"{layer}.mlp.{n}_proj") for n in ("gate", "up", "down")}
        x = x + feed_forward(norm(x, f"{layer}.post_attention_layernorm"), mlp)
    return norm(x, "norm") @ weight("embed_tokens").T


def test_the_weights_compute_what_the_checkpoint_does(smollm2):
    with load_pair(smollm2("135M", "F16")) as pair:
        text = "Rome is in Italy, Madrid is in Spain, and Paris is in"
        tokens = pair.vocabulary.tokenize(text, parse_control=False)
        logits = pair.engine.target.decode(tokens, len(tokens))
        assert pair.vocabulary.piece(int(logits[-1].argmax())) == b" France"
        assert abs(logits - reference_logits(tokens)).max() < 0.25


def convert_small_smollm3(folder, **changes):
    """It has SmolLM3's layers and files, generated weights, and SmolLM2's tokenizer."""
    config = json.loads(published("config.json").read_bytes()) | {
        "model_type": "smollm3",
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "no_rope_layer_interval": 4,
        "no_rope_layers": [1, 1, 1, 0],
    }
    in_a_layer = {
        "input_layernorm": (128,),
        "post_attention_layernorm": (128,),
        **{f"self_attn.{name}_proj": (128, 128) for name in "qo"},
        **{f"self_attn.{name}_proj": (64, 128) for name in "kv"},
        **{f"mlp.{name}_proj": (256, 128) for name in ("gate", "up")},
        "mlp.down_proj": (128, 256),
    }
    shapes = {f"layers.{n}.{name}": shape for n in range(4) for name, shape in in_a_layer.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], 128), "norm": (128,)}
    random = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": random.normal(len(shape) == 1, 0.1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    files = {
        "config.json": json.dumps(config | changes).encode(),
        "tokenizer.json": published("tokenizer.json").read_bytes(),
        "tokenizer_config.json": b"{}",
        "chat_template.jinja": b"{{ messages[0].content }}",
        "model.safetensors": safetensors_file(tensors, "BF16"),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    paths = {name: folder / name for name in checkpoint_files(files)}
    convert(paths, folder / "m.gguf", "F16", "smollm", Reporter())
    return folder / "m.gguf"


def test_smollm3_keeps_its_layers_without_rope_and_its_template_file(tmp_path):
    with load_pair(convert_small_smollm3(tmp_path)) as pair:
        tokens = list(range(100, 130))
        logits = pair.engine.target.decode(tokens, len(tokens))
        assert abs(logits - reference_logits(tokens, tmp_path.joinpath)).max() < 0.03
        assert pair.target.chat_template == "{{ messages[0].content }}"


def test_a_pattern_of_rope_that_llama_cpp_would_ignore_is_refused(tmp_path):
    with pytest.raises(LocalspecError, match="every fourth layer"):
        convert_small_smollm3(tmp_path, no_rope_layer_interval=2)
