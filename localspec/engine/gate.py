"""Whether a costly drafter runs at all: awake while it pays, otherwise paused."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, Self

from localspec.engine.acceptance import Acceptance, Rivals, mean_acceptance
from localspec.engine.drafters.base import CostlyDrafter
from localspec.engine.payoff import Payoff

PROBE_SHARE = 0.02
_PROBE_GUESSES = 8
# The reply may be shorter than expected, and lookup would have won some of the saving for free.
_CATCH_UP_MARGIN = 2.0
_MAX_TOKENS_A_STEP = 3.0
_CERTAIN = [(1.0, 1.0)]


@dataclass
class TrackRecord:
    """What is remembered of one drafter with one target."""

    acceptance: Acceptance = field(default_factory=Acceptance)
    probe_seconds: float = 0.0
    """What probes may still spend: a share of the time that has passed while it was paused."""
    rivals: Rivals = field(default_factory=Rivals)

    def for_another_slot(self) -> Self:
        return type(self)(self.acceptance.for_another_text(), rivals=self.rivals)

    def to_json(self) -> dict[str, Any]:
        return {
            "acceptance": self.acceptance.to_json(),
            "probe_seconds": self.probe_seconds,
            "rivals": astuple(self.rivals),
        }

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        allowance, rivals = stored["probe_seconds"], stored.get("rivals", ())
        if not abs(allowance) < 1e6 or not all(0 <= count < 1e6 for count in rivals):
            raise ValueError("an impossible allowance or count")
        return cls(Acceptance.from_json(stored["acceptance"]), allowance, Rivals(*rivals))


class Gate:
    def __init__(self, drafter: CostlyDrafter, record: TrackRecord) -> None:
        self.drafter = drafter
        self._record = record
        self.awake = False
        self.probing = False
        """Paused, but making one guess a step to find out whether the text has changed."""
        self.outlook = record.acceptance.outlook()
        self._may_probe = False

    def review(self, tokens: Sequence[int], payoff: Payoff, plain: float, horizon: int) -> None:
        """Decide for the next step.

        `payoff` prices time at one token per `plain` seconds, and the reply is expected to go on
        for `horizon` tokens.
        """
        drafter, record = self.drafter, self._record
        was_probing, self.awake, self.probing, self._may_probe = self.probing, False, False, False
        quote = drafter.quote(len(tokens))
        if not drafter.reaches(len(tokens)):
            return
        self.outlook = record.acceptance.outlook()
        gain = payoff.of_asking(payoff.plain, self.outlook, quote) - payoff.plain.value
        backlog = drafter.backlog_seconds(tokens)
        if gain > 0:
            miss = 1 - mean_acceptance(self.outlook)
            steps = horizon * max(miss, 1 / _MAX_TOKENS_A_STEP)
            self.awake = gain * plain * steps > _CATCH_UP_MARGIN * backlog
        elif payoff.of_asking(payoff.plain, _CERTAIN, quote) > payoff.plain.value:
            self._may_probe = True
            cost = backlog + quote.first_seconds
            reserve = 0 if was_probing else (_PROBE_GUESSES - 1) * quote.first_seconds
            if record.probe_seconds >= cost + reserve:
                self.probing = True
                record.probe_seconds -= cost

    def passed(self, tokens: int, seconds: float) -> None:
        if not self.awake and not self.probing:
            self._record.acceptance.forget_recent(tokens)
            if self._may_probe:
                self._record.probe_seconds += PROBE_SHARE * seconds
