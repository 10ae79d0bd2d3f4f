"""What `localspec train` was asked for, and how its time is divided."""

import time
from dataclasses import dataclass
from pathlib import Path

from localspec.llm.options import ModelOptions
from localspec.prompts.reader import Inputs

MOST_EPOCHS = 12
GENERATION_SHARE = 0.55
_EXIT_SECONDS = 6.0  # to start Python, delete the features and unload everything
_EVALUATION_SHARE, _MIN_EVALUATION, _MAX_EVALUATION, _MAX_EVALUATION_SHARE = 0.05, 30.0, 180.0, 0.25


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    data: Inputs
    out: Path
    minutes: float
    options: ModelOptions
    """Its settings have `max_tokens`."""
    start: str | None = None
    with_norms: bool = True
    width: int | None = None
    system: str | None = None
    disk: float = 20e9
    keep: bool = False
    restart: bool = False
    train_on: str | None = None

    @property
    def max_tokens(self) -> int:
        return int(self.options.settings["max_tokens"])


class TimeBudget:
    """Generation, training and evaluation share the time. What is left over goes to training."""

    def __init__(self, minutes: float) -> None:
        self._total = 60 * minutes
        self._end = time.monotonic() + self._total
        evaluation = min(max(_EVALUATION_SHARE * self._total, _MIN_EVALUATION), _MAX_EVALUATION)
        self._evaluation = min(evaluation, _MAX_EVALUATION_SHARE * self._total)

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    @property
    def spent(self) -> float:
        return self._total - self.left

    def charge(self, seconds: float) -> None:
        """Count the work of an earlier run. A negative charge gives time back."""
        self._end -= seconds

    def set_aside(self, seconds: float) -> None:
        """Reserve time for the evaluation, which has to load the target again."""
        self._evaluation += seconds

    def for_generation(self, done: float) -> float:
        """Return what remains for generation, after `done` seconds of it."""
        share = GENERATION_SHARE * self._total
        rest = min(share - done, (self.left - self._evaluation) * 0.65)
        return 0.0 if done and rest < 0.1 * share else max(rest, 0.1 * share)

    @property
    def training_share(self) -> float:
        """Training gets so many seconds, unless generation ends early."""
        return self._total * (1 - GENERATION_SHARE) - self._evaluation

    def for_training(self) -> float:
        return max(0.0, self.left - self._evaluation)

    def for_evaluation(self) -> float:
        spare = min(_EXIT_SECONDS, 0.1 * self._evaluation)
        return min(self.left - spare, max(self._evaluation, _MIN_EVALUATION))
