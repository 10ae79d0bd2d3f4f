"""A vocabulary with a token for each byte, and ChatML's control tokens."""

from collections.abc import Collection, Sequence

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


def add_tokenizer(
    writer: gguf.GGUFWriter, tokens: Sequence[str], user_defined: Collection[str] = ()
) -> None:
    kinds = dict.fromkeys(user_defined, gguf.TokenType.USER_DEFINED)
    kinds |= dict.fromkeys(CONTROLS, gguf.TokenType.CONTROL)
    kinds |= {token: gguf.TokenType.UNUSED for token in tokens if "[PAD" in token}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(True)
