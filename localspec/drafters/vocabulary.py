"""Whether a draft model speaks its target's language, and the id map when it nearly does."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.models.gguf.model import GgufModel

MAX_DIFFERING_SHARE = 0.01
"""If more of either vocabulary differs, padding aside, the two split text differently."""

_UNUSED_TOKEN = 5  # the GGUF token type of padding
_FIX = "Choose a draft from the target's own family, or use --draft lookup."


@dataclass(frozen=True)
class TokenMap:
    """Tokens are matched by their text, and -1 marks one that the other vocabulary lacks."""

    to_draft: NDArray[np.int64]  # [target vocabulary]
    to_target: NDArray[np.int64]  # [draft vocabulary]


def match_vocabularies(target: GgufModel, draft: GgufModel) -> TokenMap | None:
    """Return None if the vocabularies are identical. Raise if they are too far apart to map."""
    refusal = f"{draft.name} cannot draft for {target.name}"
    target_kind, draft_kind = (
        str(model.header.metadata.get("tokenizer.ggml.model")) for model in (target, draft)
    )
    if target_kind != draft_kind:
        raise LocalspecError(
            f'{refusal}: its tokenizer is of type "{draft_kind}" and the target\'s of type '
            f'"{target_kind}".',
            _FIX,
        )
    target_tokens, draft_tokens = _tokens(target), _tokens(draft)
    if target_tokens == draft_tokens:
        return None

    token_map = TokenMap(_ids_in(draft_tokens, target_tokens), _ids_in(target_tokens, draft_tokens))
    for model, ids in ((target, token_map.to_draft), (draft, token_map.to_target)):
        unmatched = int(np.count_nonzero((ids < 0) & ~_is_padding(model)))
        if unmatched > MAX_DIFFERING_SHARE * len(ids):
            raise LocalspecError(
                f"{refusal}: {unmatched:,} of the {len(ids):,} tokens of {model.name} have no "
                f"match. {first_difference(target_tokens, draft_tokens)}",
                _FIX,
            )
    return token_map


def _tokens(model: GgufModel) -> list[bytes]:
    tokens: list[bytes] = model.header.metadata["tokenizer.ggml.tokens"]
    return tokens


def _is_padding(model: GgufModel) -> NDArray[np.bool_]:
    types, size = model.header.metadata.get("tokenizer.ggml.token_type"), len(_tokens(model))
    if isinstance(types, np.ndarray) and len(types) == size:
        return np.asarray(types == _UNUSED_TOKEN)
    return np.zeros(size, np.bool_)


def _ids_in(vocabulary: list[bytes], texts: list[bytes]) -> NDArray[np.int64]:
    ids = {text: token for token, text in enumerate(vocabulary)}
    return np.array(
        [
            token if token < len(vocabulary) and vocabulary[token] == text else ids.get(text, -1)
            for token, text in enumerate(texts)
        ],
        np.int64,
    )


def first_difference(target: list[bytes], draft: list[bytes]) -> str:
    token = next(
        token
        for token in range(max(len(target), len(draft)))
        if target[token : token + 1] != draft[token : token + 1]
    )
    in_target, in_draft = (
        repr(tokens[token].decode(errors="replace")) if token < len(tokens) else "missing"
        for tokens in (target, draft)
    )
    return (
        f"The first difference is token {token}: {in_target} in the target, {in_draft} in the "
        "draft."
    )
