"""How closely a draft's vocabulary is related to its target's, from their headers."""

from itertools import compress
from typing import Literal

import numpy as np

from localspec.models.gguf.model import GgufModel

MAX_DIFFERING_SHARE = 0.01
"""If more of either vocabulary differs, padding aside, the two split text differently."""

Kinship = Literal["same", "near", "other"]

_UNUSED_TOKEN = 5  # the GGUF token type of padding


def kinship(target: GgufModel, draft: GgufModel) -> Kinship:
    if len({model.header.metadata.get("tokenizer.ggml.model") for model in (target, draft)}) > 1:
        return "other"
    if _tokens(target) == _tokens(draft):
        return "same"
    ours, theirs = _used_tokens(target), _used_tokens(draft)
    most = max(len(ours - theirs) / len(ours), len(theirs - ours) / len(theirs))
    return "near" if most <= MAX_DIFFERING_SHARE else "other"


def _tokens(model: GgufModel) -> list[bytes]:
    tokens: list[bytes] = model.header.metadata["tokenizer.ggml.tokens"]
    return tokens


def _used_tokens(model: GgufModel) -> set[bytes]:
    types, tokens = model.header.metadata.get("tokenizer.ggml.token_type"), _tokens(model)
    if isinstance(types, np.ndarray) and len(types) == len(tokens):
        return set(compress(tokens, types != _UNUSED_TOKEN)) or set(tokens)
    return set(tokens)
