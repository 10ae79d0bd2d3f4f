"""From cached replies to the rows that a head reads.

Row p of a text joins the target's states at p with token p + 1, and is scored against what the
target expected after that token. A draft token that follows row p's is scored like row p + 1.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from localspec.train.data.features import Rows, Sample, unpacked

_JUMPING_SHARE, _LONGEST_JUMP = 0.25, 16384
_SHORTENED_SHARE = 0.3


@dataclass(frozen=True)
class TrainingBatch:
    states: Tensor  # [row, 3 * target width]
    tokens: Tensor
    positions: Tensor
    ids: Tensor  # [row, likeliest]
    odds: Tensor
    scored: Tensor
    is_last: Tensor
    ends: list[int]


def make_batch(
    texts: Sequence[tuple[Rows, int]],
    device: torch.device,
    random: np.random.Generator | None = None,
) -> TrainingBatch:
    """Each text comes with the first of its rows that has odds.

    With `random`, the positions of some texts jump ahead early on. So the head meets the distances
    of a long context, and learns to ignore what is far away. Some texts also lose their
    beginning, as they do for a head that was loaded or woken after the target had read that.
    """
    texts = [_shortened(*text, random) for text in texts] if random else texts
    positions, scored = [], []
    for rows, first in texts:
        own = np.arange(len(rows) - 1)
        scored.append(own + 1 >= first)
        if random and random.random() < _JUMPING_SHARE:
            place = random.integers(1 + min(first, len(own)) * 3 // 4)
            own[place:] += random.integers(_LONGEST_JUMP)
        positions.append(own)
    ends = np.cumsum([len(each) for each in positions])
    is_last = np.zeros(ends[-1], bool)
    is_last[ends - 1] = True

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device)

    def following(field: str, kind: type) -> Tensor:
        return tensor(np.concatenate([rows[field][1:] for rows, _ in texts]).astype(kind))

    return TrainingBatch(
        states=tensor(unpacked(np.concatenate([rows["states"][:-1] for rows, _ in texts]))),
        tokens=following("token", np.int64),
        positions=tensor(np.concatenate(positions)),
        ids=following("ids", np.int64),
        odds=following("odds", np.float32),
        scored=tensor(np.concatenate(scored).nonzero()[0]),
        is_last=tensor(is_last),
        ends=ends.tolist(),
    )


def _shortened(rows: Rows, first: int, random: np.random.Generator) -> tuple[Rows, int]:
    lost = int(random.integers(1 + first * 3 // 4)) * (random.random() < _SHORTENED_SHARE)
    return rows[lost:], first - lost


def grouped(samples: Sequence[Sample], scored_rows: int, all_rows: int) -> Iterator[list[Sample]]:
    """Each group ends with the sample that brings it to either count."""
    group, scored, rows = list[Sample](), 0, 0
    for sample in samples:
        group.append(sample)
        scored, rows = scored + sample.scored, rows + sample.scored + sample.first
        if scored >= scored_rows or rows >= all_rows:
            yield group
            group, scored, rows = [], 0, 0
    if group:
        yield group
