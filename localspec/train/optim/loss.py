"""What a head is trained on, and what it is judged by."""

from collections.abc import Iterable, Iterator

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


def _judged_drafts(network: Network, batch: TrainingBatch) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the rows of each position of the drafts that are right so far, and which are again."""

    def is_right(rows: Tensor, logits: Tensor) -> Tensor:
        return network.ids[logits.argmax(-1)] == batch.ids[rows, 0]

    for rows, logits in network.unroll(batch, DEPTH, is_right):
        yield rows, is_right(rows, logits)


@torch.no_grad()
def right_tokens(network: Network, batch: TrainingBatch) -> Tensor:
    """Count them in the draft that begins at each scored row."""
    counts = torch.zeros_like(batch.tokens)
    for step, (rows, is_right) in enumerate(_judged_drafts(network, batch)):
        counts[rows - step] += is_right
    return counts[batch.scored]


@torch.no_grad()
def acceptance_by_depth(network: Network, batches: Iterable[TrainingBatch]) -> tuple[float, ...]:
    """Return how often each draft token is the target's likeliest, if those before it were."""
    counts = torch.zeros(DEPTH, 2)  # right, tried
    for batch in batches:
        for step, (rows, is_right) in enumerate(_judged_drafts(network, batch)):
            counts[step] += torch.tensor([int(is_right.sum()), len(rows)])
    return tuple(right / max(1, tried) for right, tried in counts.tolist())
