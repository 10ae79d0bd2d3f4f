"""What a run made, and whether it pays."""

from dataclasses import asdict, dataclass
from typing import Any

from localspec.drafters.kinds.lookup import LOOKUP
from localspec.measure.comparison import Outcome, Ratio
from localspec.measure.results import Result
from localspec.measure.verdict import ratio_text
from localspec.reporting import counted, shell_command
from localspec.train.config import MOST_EPOCHS

WITH_HEAD = "head + lookup"


@dataclass(frozen=True)
class Evaluation:
    results: list[Result]
    gain: Ratio
    """This compares the head and lookup with the faster of lookup alone and plain decoding."""
    idle: str | None
    """The head proposed next to nothing, for this reason."""

    @property
    def outcome(self) -> Outcome:
        return "idle" if self.idle else self.gain.outcome

    @property
    def fastest(self) -> str:
        return max(self.results, key=lambda each: each.tokens_per_second or 0).method

    @property
    def leads(self) -> bool:
        return self.outcome == "pays" and self.fastest == WITH_HEAD

    @property
    def trails(self) -> bool:
        return self.outcome != "too few samples" and not self.leads


@dataclass(kw_only=True)
class TrainResult:
    """These are the fields of `train --json`, with the evaluation's."""

    head: str
    target: str
    kind: str
    width: int
    vocabulary: int
    bytes: int
    prompts: int = 0
    prompts_used: int
    replies: int
    tokens: int
    held_out_replies: int
    steps: int
    epochs: float
    acceptance_by_depth: tuple[float, ...]
    bigram_acceptance: float
    lookup_acceptance: float
    interrupted: bool = False
    kept: bool = False
    seconds: float = 0.0
    evaluation: Evaluation | None = None

    @property
    def verdict(self) -> str:
        if (found := self.evaluation) is None:
            why = "The run was interrupted" if self.interrupted else "No reply could be timed"
            return f"{why}, so it is not known whether the head pays. `localspec bench` tells."
        gain = ratio_text(found.gain.value, found.gain.interval)
        figure = f"with lookup it writes at {gain} the best speed without it"
        match found.outcome:
            case "pays" if found.leads:
                return f"The head pays: {figure}. `auto` uses it from now on."
            case "pays":
                return (
                    f"The head pays: {figure}. But {found.fastest} was faster, so `auto` keeps it."
                )
            case "too few samples":
                drafts = "--draft", self.head, "--draft", LOOKUP
                command = shell_command(["localspec", "bench", self.target, *drafts])
                return (
                    f"There are too few samples to judge the head: {figure}, over "
                    f"{counted(found.gain.samples, 'sample')}. `{command}` measures more."
                )
        why = f"stayed idle, because {found.idle}" if found.idle else f"does not pay here: {figure}"
        return f"The head {why}. {self._way_on} `auto` takes it only if it has no other drafter."

    @property
    def _way_on(self) -> str:
        if self.epochs >= MOST_EPOCHS and self.prompts_used >= self.prompts:
            return "It has learned what these prompts can teach, and more of them may help."
        if self.kept:
            return "With more --minutes, the same command trains it on."
        return "A run that is given this head as --from, and another --out, trains it on."

    def to_json(self) -> dict[str, Any]:
        found = self.evaluation
        own = {name: value for name, value in vars(self).items() if name != "evaluation"}
        return own | {
            "results": list(map(asdict, found.results)) if found else [],
            "speedup": found and found.gain.value,
            "interval": found and found.gain.interval,
            "outcome": found and found.outcome,
            "pays": found and found.outcome == "pays",
            "verdict": self.verdict,
        }
