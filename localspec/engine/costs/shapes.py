"""The price of changing a batch's shape, which makes a policy hold one steady and pad its drafts.

llama.cpp reuses a graph, and CUDA its captured graph, only while its rows and outputs hold. A size
other than the last is therefore charged one change. Every size is also charged for what follows:
staying at it although another has lately been better, or else a second change, whichever is less.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, zip_longest

from localspec.engine.costs.cost_model import CostModel

_NEGLIGIBLE = 0.02  # of a plain step
# Where a change costs more of a plain step, growing a draft by what a reply can afford would take
# too many changes. In replays, it cost up to a quarter of the mean speed.
_DEAR = 0.25
_MEMORY = 0.9  # What a row has lately been worth spans about ten steps.
_HORIZON = 5.0  # That is trusted to hold for so many steps.


class ShapePrices:
    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._gains: list[float] = []  # of the second row, the third and so on, summed with decay
        self._steps = 0.0

    def matter(self, depth: int) -> bool:
        return self._costs.reshape_seconds > _NEGLIGIBLE * self._costs.seconds(1, depth)

    def are_dear(self, depth: int) -> bool:
        return self._costs.reshape_seconds > _DEAR * self._costs.seconds(1, depth)

    def held_rows(self, replayed: int) -> int:
        """After `replayed` rows, so many more would repeat the last shape. 0 means that none do."""
        rows, before = self._costs.held
        return rows - replayed if replayed == before else 0

    def entry_seconds(self) -> float:
        """Drafting must win so much in each step to be worth leaving plain steps and returning."""
        return 2 * self._costs.reshape_seconds / _HORIZON

    def observe(self, gains: Sequence[float]) -> None:
        """Each row after the first would have added so many tokens to this step."""
        pairs = zip_longest(self._gains, gains, fillvalue=0.0)
        self._gains = [_MEMORY * earlier + gain for earlier, gain in pairs]
        self._steps = _MEMORY * self._steps + 1

    def added_to(
        self, seconds: Mapping[int, float], rate: float, replayed: int = 0
    ) -> dict[int, float]:
        """`rate` is in tokens a second. The batch begins with `replayed` rows beside these."""
        change, held = self._costs.reshape_seconds, self.held_rows(replayed)
        gains = list(accumulate(self._gains, initial=0.0))
        scale = 1 / (rate * max(self._steps, 1))
        net = {
            rows: each - scale * gains[min(rows, len(gains)) - 1] for rows, each in seconds.items()
        }
        best = min(net.values())
        return {
            rows: each + change * (rows != held) + min(change, _HORIZON * (net[rows] - best))
            for rows, each in seconds.items()
        }
