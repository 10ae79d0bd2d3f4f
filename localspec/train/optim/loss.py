"""What a head is trained on, and what it is judged by."""

from collections.abc import Iterable

import torch
from torch import Tensor

from localspec.train.data.batches import TrainingBatch
from localspec.train.head.dimensions import DEPTH
from localspec.train.head.network import Network

_DEPTH_WEIGHT = 0.8
_WRONG_DRAFTS_KEPT = 0.15


def draft_loss(network: Network, batch: TrainingBatch) -> tuple[Tensor, float]:
    """Return the cross-entropy against the target's odds, over the draft and for its first token.

    A token counts only if those before it were accepted, so few wrong drafts are unrolled further.
    """

    def goes_on(rows: Tensor, logits: Tensor) -> Tensor:
        is_right = network.ids[logits.argmax(-1)] == batch.tokens.roll(-1)[rows]
        return is_right | (torch.rand(len(rows), device=rows.device) < _WRONG_DRAFTS_KEPT)

    terms = []
    for rows, logits in network.unroll(batch, DEPTH, goes_on):
        places = network.places[batch.ids[rows]]
        odds = batch.odds[rows] * (places >= 0)  # It cannot propose the others.
        ours = logits.log_softmax(-1, torch.float32).gather(-1, places.clamp(min=0))
        terms.append(-(odds * ours).sum() / len(batch.scored))
    weighted = torch.stack([_DEPTH_WEIGHT**step * term for step, term in enumerate(terms)])
    return weighted.sum(), terms[0].item()


@torch.no_grad()
def acceptance_by_depth(network: Network, batches: Iterable[TrainingBatch]) -> tuple[float, ...]:
    """Return how often each draft token is the target's likeliest, if those before it were."""
    counts = torch.zeros(DEPTH, 2)  # right, tried
    for batch in batches:

        def is_right(rows: Tensor, logits: Tensor, batch: TrainingBatch = batch) -> Tensor:
            return network.ids[logits.argmax(-1)] == batch.ids[rows, 0]

        for step, (rows, logits) in enumerate(network.unroll(batch, DEPTH, is_right)):
            counts[step] += torch.tensor([int(is_right(rows, logits).sum()), len(rows)])
    return tuple(right / max(1, tried) for right, tried in counts.tolist())


@torch.no_grad()
def guesses_by_depth(network: Network, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
    """Return each scored row's likeliest token and its probability, as [depth in a draft, row].

    The draft's earlier tokens are the text's. A reply's first rows repeat their deepest guess.
    """
    tokens = batch.tokens.new_zeros(DEPTH, len(batch.tokens))
    confidences = torch.zeros_like(tokens, dtype=torch.float32)
    drafts = network.unroll(batch, DEPTH, lambda rows, _: torch.ones_like(rows, dtype=torch.bool))
    for depth, (rows, logits) in enumerate(drafts):
        confidences[depth:, rows], best = logits.softmax(-1, torch.float32).max(-1)
        tokens[depth:, rows] = network.ids[best]
    return tokens[:, batch.scored], confidences[:, batch.scored]
