"""The first part of a run: the target answers the prompts, and the cache takes its states."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice

from localspec.config import MAX_SLOTS
from localspec.errors import LocalspecError
from localspec.llm.llm import LLM
from localspec.plan.headroom import with_most_slots
from localspec.reporting import Reporter, counted, format_size
from localspec.runtime.interrupts import deferred_interrupt
from localspec.train.config import TimeBudget
from localspec.train.data.corpus import FEWEST_PROMPTS
from localspec.train.data.features import Features, Rows, has_both_parts
from localspec.train.data.sources import Source
from localspec.train.data.split import Data, TeacherJob, source_of
from localspec.train.plan import TrainPlan
from localspec.train.stages.agenda import Agenda
from localspec.train.stages.outlook import look_ahead
from localspec.train.stages.teacher import Teacher

_RAM_SHARE = 0.2


def generate_features(
    plan: TrainPlan, agenda: Agenda, features: Features, time_budget: TimeBudget, reporter: Reporter
) -> None:
    """Generate until its share of the time, its room on the disk or the jobs run out."""
    before, data = len(features.samples), agenda.data
    if next(agenda.jobs(), None):
        left = time_budget.left
        with load_teacher(plan, data, reporter) as teacher:
            time_budget.set_aside(left - time_budget.left)
            outlook = look_ahead(teacher, agenda, plan.config, time_budget)
            reporter.notice(outlook.text)
            _write(teacher, agenda, features, outlook.seconds, reporter)
        if unfit := len(teacher.unfit):
            why = _why(teacher, plan.load.config.ctx)
            reporter.notice(f"Left out {unfit:,} of the prompts. {why}")
        new = features.samples[before:]
        reporter.notice(
            f"Wrote {counted(len(new), 'reply', 'replies')} to "
            f"{counted(len({source_of(sample.job) for sample in new}), 'prompt')}. The head learns "
            f"from {len(features.learned_sources):,} of {len(data.training):,}, in "
            f"{format_size(features.size)} of features."
        )
    if not has_both_parts(features.samples):
        raise LocalspecError(
            f"{plan.target.name} wrote too little to learn from.",
            "Raise --minutes or --disk. If its replies are empty, check its chat template.",
        )


@contextmanager
def load_teacher(plan: TrainPlan, data: Data, reporter: Reporter) -> Iterator[Teacher]:
    """Load as many slots as fit. The rows of each wait in RAM until its reply ends."""
    text_bytes = plan.load.config.ctx * plan.row_bytes
    room = int(_RAM_SHARE * (plan.load.machine.ram or 0) / text_bytes)
    load = with_most_slots(plan.load, max(1, min(MAX_SLOTS, room)))
    with LLM(load, plan.config.options, reporter) as llm:
        teacher = Teacher(llm, plan.wiring)
        _check_prompts(teacher, data, plan.load.config.ctx)
        yield teacher


def _write(
    teacher: Teacher, agenda: Agenda, features: Features, seconds: float, reporter: Reporter
) -> None:
    started, earlier, is_full = time.monotonic(), features.seconds, False
    tokens = sum(sample.scored for sample in features.samples)

    def store(job: TeacherJob, rows: Rows, first: int) -> None:
        nonlocal tokens, is_full
        is_full = is_full or features.size + rows.nbytes > agenda.budget
        if not is_full:
            spent = earlier + time.monotonic() - started
            features.add(rows, first, job.number, spent, held_out=job.held_out)
            tokens += len(rows) - first
            reporter.detail(
                f"{len(features.samples):,} replies, {tokens:,} tokens, "
                f"{format_size(features.size)} of {format_size(agenda.budget)}"
            )

    with (
        reporter.task("Writing replies") as advance,
        deferred_interrupt() as interrupted,
        closing(teacher.work(agenda.jobs(), store)) as batches,
    ):
        for _ in batches:
            done = max((time.monotonic() - started) / seconds, features.size / agenda.budget)
            advance(done)
            if done >= 1 or is_full or interrupted.is_set():
                break
    if interrupted.is_set():
        raise KeyboardInterrupt


def _check_prompts(teacher: Teacher, data: Data, context: int) -> None:
    def usable(sources: list[Source], enough: int) -> int:
        fitting = (source for source in sources if teacher.prepare(source.case))
        return sum(len(source.case.turns) for source in islice(fitting, enough))

    held_out, training = (usable(part, FEWEST_PROMPTS) for part in (data.held_out, data.training))
    if not (held_out and training) or held_out + training < FEWEST_PROMPTS:
        raise LocalspecError(
            f"Only {held_out + training} of the prompts can be used, and training needs "
            f"{FEWEST_PROMPTS}, some of which are held out.",
            _why(teacher, context),
        )


def _why(teacher: Teacher, context: int) -> str:
    return str(teacher.refusal or f"Raise --ctx for those that do not fit {context:,} tokens.")
