"""The recent speed-up over plain decoding, which sets the rate in the draft objective."""

import math

from localspec.engine.costs.cost_model import NO_SHAPE, CostModel, Timing
from localspec.engine.costs.shapes import ShapePrices

_RATE_MEMORY = 0.95  # The rate spans about 20 steps: enough to be steady, and short beside a reply.
_STARTING_STEPS = 4.0  # A reply starts as if after so many plain steps, so one hit cannot sway it.
# A reply that trails plain decoding raises its rate, so it drafts only where the gain is clear.
# In replays, that cost 2% of the mean speed and gave the worst reply as much.
_MARGIN_A_LOST_STEP, _WIDEST_MARGIN = 0.3, 0.5
_LOSS_TOLERATED = 1.0  # One rejected draft may lose this many plain steps, and is no trend.
_FORGIVEN_A_STEP = 0.01  # Plain steps wear a loss off, so that drafting is tried again.
_PLAIN_OVERHEAD = 1.05  # A step of one row that took longer than this also ran a drafter.
# Every comparison rests on the cost of a plain step, so about 1% of the steps are kept plain.
_PLAIN_EVERY, _PLAIN_EVERY_WHEN_UNSURE = 96, 4
_RARER_BY_CHANGE = 8  # They are rarer where the change of shape makes each of them dear.


class SpeedupTracker:
    """Time is counted in plain steps, so that a change in the machine's speed drops out."""

    def __init__(self, costs: CostModel, longest_lead: float = math.inf) -> None:
        """Gains of more than `longest_lead` plain steps do not excuse later losses."""
        self.costs, self._longest_lead = costs, longest_lead
        self.shapes = ShapePrices(costs)
        self._since_plain = 0
        self.restart()

    def restart(self) -> None:
        self._tokens = self._plain_steps = _STARTING_STEPS
        self.costs.held = NO_SHAPE
        self._behind = 0.0  # The reply trails plain decoding by so many steps.
        self._since_plain = max(self._since_plain, _PLAIN_EVERY_WHEN_UNSURE)

    def is_plain_due(self, depth: int) -> bool:
        known = self.costs.knows_plain_cost(depth)
        changes = 2 * self.costs.reshape_seconds / self.costs.seconds(1, depth)  # there and back
        usual = _PLAIN_EVERY if known else _PLAIN_EVERY_WHEN_UNSURE
        return self._since_plain >= usual * (1 + _RARER_BY_CHANGE * changes)

    @property
    def min_rate(self) -> float:
        """Drafting must yield at least so many tokens in the time of a plain step."""
        loss = max(0.0, self._behind - _LOSS_TOLERATED)
        return 1 + min(_WIDEST_MARGIN, _MARGIN_A_LOST_STEP * loss)

    @property
    def rate(self) -> float:
        """The time of a plain step has recently yielded so many tokens, or else `min_rate`."""
        return max(self._tokens / self._plain_steps, self.min_rate)

    def observe(self, tokens: float, timing: Timing) -> None:
        was_reshaped = self.costs.held.rows > 1
        self.costs.observe(timing.rows, timing.depth, timing.target_seconds, timing.replayed)
        self._since_plain = 0 if timing.rows == 1 else self._since_plain + 1
        plain_steps = timing.step_seconds / self.costs.seconds(1, timing.depth)
        self._tokens = _RATE_MEMORY * self._tokens + tokens
        self._plain_steps = _RATE_MEMORY * self._plain_steps + plain_steps
        # A plain step is level by definition, whatever the machine's speed did.
        drafted = timing.rows > 1 or timing.step_seconds > _PLAIN_OVERHEAD * timing.target_seconds
        self._behind += plain_steps - tokens if drafted or was_reshaped else -_FORGIVEN_A_STEP
        self._behind = max(self._behind, -self._longest_lead)
