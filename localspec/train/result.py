"""What a run made, and whether it pays."""

from dataclasses import asdict, dataclass, field
from typing import Any

from localspec.bench.results import Result
from localspec.bench.verdict import WORTH_HAVING
from localspec.drafters.kinds.lookup import LOOKUP
from localspec.drafters.request import NONE

WITH_HEAD = "head + lookup"


@dataclass(kw_only=True)
class TrainResult:
    """These are the fields of `train --json`."""

    head: str
    target: str
    kind: str
    width: int
    vocabulary: int
    bytes: int
    replies: int
    tokens: int
    held_out_replies: int
    steps: int
    epochs: float
    acceptance_by_depth: tuple[float, ...]
    bigram_acceptance: float
    lookup_acceptance: float
    interrupted: bool = False
    seconds: float = 0.0
    results: list[Result] = field(default_factory=list)

    @property
    def speedup(self) -> float | None:
        """Compare the head and lookup with lookup alone or plain decoding, whichever is faster."""
        rates = self._rates
        without = max(rates.get(NONE, 0), rates.get(LOOKUP, 0))
        return rates[WITH_HEAD] / without if without and WITH_HEAD in rates else None

    @property
    def pays(self) -> bool | None:
        return None if self.speedup is None else self.speedup >= WORTH_HAVING

    @property
    def fastest(self) -> str | None:
        return max(self._rates, key=self._rates.__getitem__, default=None)

    @property
    def leads(self) -> bool:
        return bool(self.pays) and self.fastest == WITH_HEAD

    @property
    def verdict(self) -> str:
        if self.speedup is None:
            why = "The run was interrupted" if self.interrupted else "No reply could be timed"
            return f"{why}, so it is not known whether the head pays. `localspec bench` tells."
        figure = f"with lookup it writes at {self.speedup:.2f}× the best speed without it"
        if not self.pays:
            return (
                f"The head does not pay here: {figure}. More --minutes or more prompts may change "
                "that. `auto` takes it only if it has no other drafter, and pauses it."
            )
        if not self.leads:
            return f"The head pays: {figure}. But {self.fastest} is faster, so `auto` keeps that."
        return f"The head pays: {figure}. `auto` uses it from now on."

    def to_json(self) -> dict[str, Any]:
        derived = {"speedup": self.speedup, "pays": self.pays, "verdict": self.verdict}
        return asdict(self) | derived

    @property
    def _rates(self) -> dict[str, float]:
        return {each.method: rate for each in self.results if (rate := each.tokens_per_second)}
