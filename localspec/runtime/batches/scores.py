"""A drafter's scores for the next token: a whole row of logits, or only the highest."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Shortlist(NamedTuple):
    """A shortlist's tokens are in no order, and all other tokens count as impossible."""

    ids: NDArray[np.int32]
    logits: Logits
    vocabulary: int


Scores = Logits | Shortlist


def whole_row(scores: Scores) -> Logits:
    if not isinstance(scores, Shortlist):
        return scores
    row = np.full(scores.vocabulary, -np.inf, np.float32)
    row[scores.ids] = scores.logits
    return row
