"""What generation has left to do, given the replies that are stored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from localspec.train.config import TimeBudget
from localspec.train.data.features import Sample, has_both_parts, rows_used, seconds_taken
from localspec.train.data.split import Data, TeacherJob, repeat_of, source_of
from localspec.train.plan import TrainPlan
from localspec.train.resume import TrainingRun

_WORTH_FILLING = 0.2  # of the budget


@dataclass(frozen=True)
class Agenda:
    data: Data
    samples: list[Sample]
    """These of the stored replies stay."""
    seconds: float
    """They took so long to write."""
    new: frozenset[int]
    """These sources came with a change of the data."""
    is_catching_up: bool
    """Generation had ended, so only new sources are answered, and as often as the others were."""
    budget: int
    row_bytes: int

    def jobs(self) -> Iterator[TeacherJob]:
        if not self.is_catching_up:
            return self.not_done(self.data.jobs(self.new))
        parts = (self.data.training, self.data.held_out)
        new = Data(*([each for each in part if each.id in self.new] for part in parts))
        repeats = 1 + max(repeat_of(sample.job) for sample in self.samples)
        return self.not_done(new.jobs(repeats=repeats))

    def not_done(self, jobs: Iterator[TeacherJob]) -> Iterator[TeacherJob]:
        done = {sample.job for sample in self.samples}
        return (job for job in jobs if job.number not in done)


def make_agenda(run: TrainingRun, plan: TrainPlan, budget: int, time_budget: TimeBudget) -> Agenda:
    """This also charges the time that the stored replies and the checkpoint took."""
    samples, new = run.kept, frozenset(run.record.unanswered)
    most_rows, text_rows = budget // plan.row_bytes, plan.load.config.ctx
    if answered := {source_of(sample.job) for sample in samples}:
        wanted = len(new - answered) * most_rows / len(answered | new)
        room = min(max(wanted, text_rows), most_rows / 2) if wanted else 0
        samples = within(samples, most_rows - room) if room else samples
    seconds = seconds_taken(samples, run.stored)
    time_budget.charge(seconds + run.workspace.trained_seconds)
    # The little room that an edit frees is for its own new text.
    spare = max(text_rows, _WORTH_FILLING * most_rows) if new else text_rows
    has_room = rows_used(samples) + spare <= most_rows and len(samples) == len(run.kept)
    is_due = time_budget.for_generation(seconds) and has_room
    is_catching_up = has_both_parts(samples) and not is_due
    return Agenda(run.data, samples, seconds, new, is_catching_up, budget, plan.row_bytes)


def within(samples: Sequence[Sample], most_rows: float) -> list[Sample]:
    """Make room by dropping replies to the prompts that have the most."""
    excess, dropped = rows_used(samples) - most_rows, set[int]()
    training = [at for at, sample in enumerate(samples) if not sample.held_out]
    for at in sorted(training[1:], key=lambda at: (repeat_of(samples[at].job), at), reverse=True):
        if excess <= 0:
            break
        excess -= samples[at].spans[-1][1]
        dropped.add(at)
    return [sample for at, sample in enumerate(samples) if at not in dropped]
