"""The model's own probabilities, before any bias, grammar, truncation or temperature."""

import numpy as np

from localspec.engine.decoder import Logits
from localspec.engine.events import Logprob

_IMPOSSIBLE = -9999.0  # as OpenAI writes it, since JSON has no infinity


def logprob_of(token: int, logits: Logits, count: int) -> Logprob:
    """Also list the `count` likeliest tokens."""
    shifted = logits - logits.max()
    total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))

    def scored(each: int) -> Logprob:
        return Logprob(each, max(_IMPOSSIBLE, float(shifted[each]) - total))

    count = min(count, len(logits))
    ids = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    likeliest = sorted(map(scored, ids), key=lambda each: (-each.value, each.token))
    return scored(token)._replace(likeliest=tuple(likeliest))
