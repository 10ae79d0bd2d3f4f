"""The first part of a run: the target answers the prompts, and the cache takes its states."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, islice

import numpy as np

from localspec.chat.prompt import open_prompts
from localspec.config import MAX_SLOTS
from localspec.errors import LocalspecError
from localspec.llm.loader import load_context, start_threads
from localspec.plan.headroom import with_most_slots
from localspec.reporting import Reporter, format_size
from localspec.runtime.interrupts import deferred_interrupt
from localspec.train.config import TimeBudget, TrainConfig
from localspec.train.data.features import Features, Rows, unpacked
from localspec.train.data.sources import Source
from localspec.train.data.split import FEWEST_PROMPTS, Data
from localspec.train.plan import TrainPlan
from localspec.train.stages.teacher import Job, Teacher

_MOST_REPLIES = 64  # to one prompt
_RAM_SHARE = 0.2


def generate_features(
    config: TrainConfig,
    plan: TrainPlan,
    data: Data,
    features: Features,
    budget: int,
    time_budget: TimeBudget,
    reporter: Reporter,
) -> None:
    """Generate until its share of the time, the `budget` of bytes or the prompts run out."""
    done, context = {sample.job for sample in features.samples}, plan.load.config.ctx
    jobs = (job for job in _jobs(data) if job.number not in done)
    text_bytes = context * features.row_type.itemsize
    is_due = time_budget.for_generation(features.seconds) and features.size + text_bytes <= budget
    if (is_due or not _has_both_parts(features)) and (first := next(jobs, None)):
        left = time_budget.left
        with _teacher(config, plan, text_bytes, reporter) as teacher:
            time_budget.set_aside(left - time_budget.left)
            _check_prompts(teacher, data, context)
            seconds = time_budget.for_generation(features.seconds) or time_budget.for_generation(0)
            _write(teacher, chain([first], jobs), features, budget, seconds, reporter)
        if unfit := len(teacher.unfit):
            reporter.notice(f"Left out {unfit:,} of the prompts. {_why(teacher, context)}")
    if not _has_both_parts(features):
        raise LocalspecError(
            f"{plan.target.name} wrote too little to learn from.",
            "Raise --minutes or --disk. If its replies are empty, check its chat template.",
        )


@contextmanager
def _teacher(
    config: TrainConfig, plan: TrainPlan, text_bytes: int, reporter: Reporter
) -> Iterator[Teacher]:
    """Load as many slots as fit. The `text_bytes` of each wait in RAM until its reply ends."""
    room = int(_RAM_SHARE * (plan.load.machine.ram or 0) / text_bytes)
    load, reasoning = with_most_slots(plan.load, max(1, min(MAX_SLOTS, room))), config.reasoning
    with ExitStack() as resources:
        pool = start_threads(load.machine.threads, resources)
        context = load_context(load, load.target, reporter, resources, pool, drafted=False)
        vocabulary = context.model.vocabulary
        prompts, stop = open_prompts(plan.target, vocabulary, config.template, reasoning, reporter)
        yield Teacher(context, plan.wiring, prompts, stop, config.max_tokens, reasoning)


def _jobs(data: Data) -> Iterator[Job]:
    """The order never varies. Held-out prompts come early, so that any run has some."""
    training = (
        (source.case, False, source.quotes_text and not repeat)
        for repeat in range(_MOST_REPLIES)
        for source in data.training
    )
    mixed = ([(source.case, True, False), *islice(training, 2)] for source in data.held_out)
    for number, fields in enumerate(chain(chain.from_iterable(mixed), training)):
        yield Job(number, *fields)


def _write(
    teacher: Teacher,
    jobs: Iterator[Job],
    features: Features,
    budget: int,
    seconds: float,
    reporter: Reporter,
) -> None:
    started, earlier, is_full = time.monotonic(), features.seconds, False
    tokens = sum(sample.scored for sample in features.samples)

    def store(job: Job, rows: Rows, first: int) -> None:
        nonlocal tokens, is_full
        is_full = is_full or features.size + rows.nbytes > budget
        if not is_full and np.isfinite(unpacked(rows["states"])).all():
            spent = earlier + time.monotonic() - started
            features.add(rows, first, job.number, spent, held_out=job.held_out)
            tokens += len(rows) - first
            reporter.detail(
                f"{len(features.samples):,} replies, {tokens:,} tokens, "
                f"{format_size(features.size)} of {format_size(budget)}"
            )

    with (
        reporter.task("Writing replies") as advance,
        deferred_interrupt() as interrupted,
        closing(teacher.work(jobs, store)) as batches,
    ):
        for _ in batches:
            advance(done := max((time.monotonic() - started) / seconds, features.size / budget))
            if done >= 1 or is_full or interrupted.is_set():
                break
    if interrupted.is_set():
        raise KeyboardInterrupt


def _check_prompts(teacher: Teacher, data: Data, context: int) -> None:
    def usable(sources: list[Source], enough: int) -> int:
        fitting = (source for source in sources if teacher.prompt_for(source.case))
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


def _has_both_parts(features: Features) -> bool:
    return len({sample.held_out for sample in features.samples}) == 2
