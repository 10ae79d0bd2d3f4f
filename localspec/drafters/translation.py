"""A draft model with another vocabulary, whose tokens are matched to the target's by their text.

The draft reads each of the target's tokens as the tokens that spell it. Its scores go to the
target's tokens of the same text, so the two share their sampling noise (after arXiv 2502.05202).
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self

import numpy as np

from localspec.engine.decoder import Logits
from localspec.engine.sampling.sampler import Sampler
from localspec.engine.sampling.truncation import NEAR_TOP, likeliest
from localspec.engine.spec_decode.asks import Asking
from localspec.engine.spec_decode.drafter import (
    DraftToken,
    NeuralDrafter,
    ProposeCost,
    draft_token_from,
)
from localspec.runtime.batches.image_tokens import is_text
from localspec.runtime.batches.scores import Scores, whole_row

_CONSIDERED = 16  # of the draft's likeliest tokens, for those that the target lacks
_MAX_JOINED = 3  # tokens of the draft for one of the target's, such as its three digits


class TextScorer(NeuralDrafter, Protocol):
    def scores(self, tokens: Sequence[int], draft: Sequence[int]) -> Asking[Scores]:
        """Score the token after `tokens + draft`. The result is valid until the next call."""

    def with_fixed_costs(self, timings: Any) -> "TextScorer": ...


class Spellings:
    """These are the bytes of each token of a vocabulary."""

    def __init__(self, pieces: Sequence[bytes], bos: int | None = None) -> None:
        """A text begins with `bos`, if there is one."""
        self.pieces, self.bos, self.opening = pieces, bos, [] if bos is None else [bos]
        # Tokens that stand for single bytes come first, so the usual token of a text wins here.
        self.ids = {piece: token for token, piece in enumerate(pieces) if piece}

    def split(self, text: bytes) -> list[int]:
        """Take the longest token at each place, and pass over a byte that none spells."""
        tokens = []
        while text:
            end = next((n for n in range(len(text), 1, -1) if text[:n] in self.ids), 1)
            if text[:end] in self.ids:
                tokens.append(self.ids[text[:end]])
            text = text[end:]
        return tokens


class Translation:
    def __init__(self, target: Spellings, draft: Spellings, *, is_foreign: bool = True) -> None:
        """Within a family, the few tokens that the target lacks are padding and the like."""
        self.target, self.draft, self._is_foreign = target, draft, is_foreign
        twins = np.array([draft.ids.get(piece, -1) for piece in target.pieces])
        self._twins, self._lacking = np.maximum(twins, 0), np.flatnonzero(twins < 0)
        self.to_draft = functools.cache(self._to_draft)
        # Vocabularies differ most often in how they join digits, marks and line breaks.
        joined = [target.pieces[token] for token in self._lacking.tolist() if is_foreign]
        self.joinable = {
            piece[:end]
            for piece in joined
            if piece.isascii() and not any(chr(byte).isalpha() for byte in piece)
            for end in range(1, len(piece))
        }
        """These texts begin a token that the target has and the draft lacks."""

    def text(self, tokens: Sequence[int]) -> list[int]:
        opening = [] if self.target.opening else self.draft.opening
        return [*opening, *(own for token in tokens for own in self.to_draft(token))]

    def in_target_ids(self, own: Scores) -> Scores:
        """A token that the target lacks gives its probability to the first that spells it there."""
        logits = whole_row(own)
        scores: Logits = logits[self._twins]
        scores[self._lacking] = -np.inf
        if not self._is_foreign or not np.isfinite(logits.max()):
            return scores
        for token in likeliest(logits, _CONSIDERED, NEAR_TOP)[0]:
            if (piece := self.draft.pieces[token]) not in self.target.ids:
                for first in self.target.split(piece)[:1]:
                    scores[first] = np.logaddexp(scores[first], logits[token])
        return scores

    def _to_draft(self, token: int) -> list[int]:
        if not is_text(token):
            return []
        if token == self.target.bos:
            return self.draft.opening
        return self.draft.split(self.target.pieces[token])


class WithoutImages(Translation):
    """A draft of the target's own vocabulary reads the same text, less the rows of its images."""

    def __init__(self) -> None:
        super().__init__(nothing := Spellings([]), nothing, is_foreign=False)

    def in_target_ids(self, own: Scores) -> Scores:
        return own

    def _to_draft(self, token: int) -> list[int]:
        return [token] if is_text(token) else []


class TranslatingDrafter:
    """`_text` holds the draft's tokens for the first `_read` of the target's."""

    reads_states = drafts_blocks = False

    def __init__(self, inner: TextScorer, translation: Translation) -> None:
        self.name, self._inner, self._translation = inner.name, inner, translation
        self._text: list[int] = []
        self._read = 0

    def start(self, tokens: Sequence[int], sampler: Sampler) -> None:
        self._sampler, self._text, self._read = sampler, self._translation.text(()), 0
        self._inner.start(self._translated(tokens), sampler)

    def reaches(self, length: int) -> bool:
        return self._inner.reaches(len(self._text) + length - self._read)

    def propose_cost(self, depth: int, draft: Sequence[int] = ()) -> ProposeCost:
        return self._inner.propose_cost(depth)

    def backlog_seconds(self, tokens: Sequence[int]) -> float:
        return self._inner.backlog_seconds(text) if (text := self._translated(tokens)) else 0.0

    def prefill(self, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        if (text := self._translated(tokens)) and self._inner.reaches(len(text)):
            yield from self._inner.prefill(text)

    def propose(self, tokens: Sequence[int], draft: Sequence[int]) -> Asking[DraftToken | None]:
        text, translation = self._translated(tokens), self._translation
        own = [each for token in draft for each in translation.to_draft(token)]
        if not text or not self._inner.reaches(len(text) + len(own) + _MAX_JOINED):
            return None
        scores = translation.in_target_ids((yield from self._inner.scores(text, own)))
        proposal = draft_token_from(scores, self.name, self._sampler, tokens, draft)
        return (yield from self._joined(proposal, own))

    def rewind(self, length: int) -> None:
        self._inner.rewind(length)

    def timings(self) -> Any:
        return self._inner.timings()

    def with_fixed_costs(self, timings: Any) -> Self:
        return type(self)(self._inner.with_fixed_costs(timings), self._translation)

    def _joined(self, proposal: DraftToken, own: Sequence[int]) -> Asking[DraftToken]:
        """Read ahead where the target would write this token and the draft's next as one."""
        if not (translation := self._translation).joinable:
            return proposal
        piece = translation.target.pieces[proposal.token]
        own = [*own, *translation.to_draft(proposal.token)]
        for _ in range(_MAX_JOINED - 1):
            length = len(self._text) + len(own)
            if piece not in translation.joinable or not self._inner.reaches(length):
                break
            scores = yield from self._inner.scores(self._text, own)
            own.append(int(whole_row(scores).argmax()))
            piece += translation.draft.pieces[own[-1]]
            if (token := translation.target.ids.get(piece)) is not None:
                others = [(proposal.token, proposal.confidence / 3), *proposal.alternatives[:1]]
                proposal = proposal._replace(
                    token=token, confidence=proposal.confidence * 2 / 3, alternatives=others
                )
        return proposal

    def _translated(self, tokens: Sequence[int]) -> list[int]:
        for token in tokens[self._read :]:
            self._text += self._translation.to_draft(token)
        self._read = len(tokens)
        return self._text
