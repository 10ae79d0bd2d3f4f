"""A vocabulary with a token for each byte, and ChatML's control tokens."""

from collections.abc import Sequence
from typing import Any

import gguf

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def byte_tokens() -> list[str]:
    """Spell the 256 bytes as byte-level BPE does."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]


TOKENS = [*CONTROLS, *byte_tokens(), "ab"]


def tokens_of(vocabulary: int) -> list[str]:
    return [*TOKENS, *(f"word{token}" for token in range(len(TOKENS), vocabulary))]


def tokenizer_metadata(tokens: Sequence[str]) -> dict[str, Any]:
    kinds = dict.fromkeys(CONTROLS, gguf.TokenType.CONTROL)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": list(tokens),
        "tokenizer.ggml.token_type": [kinds.get(token, gguf.TokenType.NORMAL) for token in tokens],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": True,
    }
