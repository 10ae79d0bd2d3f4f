"""The first part of a run: the target answers the prompts, and the cache takes its states."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from localspec.chat.prompt import open_prompts
from localspec.engine.loading import Loader
from localspec.errors import LocalspecError
from localspec.plan.room import most_slots
from localspec.reporting import Reporter, format_size
from localspec.runtime.interrupts import deferred_interrupt
from localspec.runtime.layout import MAX_SLOTS
from localspec.train.data import FEWEST_PROMPTS, Data
from localspec.train.features import Features, Rows, unpacked
from localspec.train.order import Order, Timetable
from localspec.train.sources import Source
from localspec.train.subject import Subject
from localspec.train.teacher import Job, Teacher

_MOST_REPLIES = 64  # to one prompt
_RAM_SHARE = 0.2


def collect(
    order: Order,
    subject: Subject,
    data: Data,
    features: Features,
    budget: int,
    timetable: Timetable,
    reporter: Reporter,
) -> None:
    """Until its share of the time, the `budget` of bytes or the prompts run out."""
    done, context = {sample.job for sample in features.samples}, subject.launch.settings.context
    jobs = (job for job in _jobs(data) if job.number not in done)
    text_bytes = context * features.row_type.itemsize
    is_due = timetable.for_writing(features.seconds) and features.size + text_bytes <= budget
    if (is_due or not _has_both_parts(features)) and (first := next(jobs, None)):
        left = timetable.left
        with _teacher(order, subject, text_bytes, reporter) as teacher:
            timetable.set_aside(left - timetable.left)
            _check_prompts(teacher, data, context)
            seconds = timetable.for_writing(features.seconds) or timetable.for_writing(0)
            _write(teacher, chain([first], jobs), features, budget, seconds, reporter)
        if unfit := len(teacher.unfit):
            reporter.notice(f"Left out {unfit:,} of the prompts. {_why(teacher, context)}")
    if not _has_both_parts(features):
        raise LocalspecError(
            f"{subject.target.name} wrote too little to learn from.",
            "Raise --minutes or --disk. If its replies are empty, check its chat template.",
        )


@contextmanager
def _teacher(
    order: Order, subject: Subject, text_bytes: int, reporter: Reporter
) -> Iterator[Teacher]:
    """With as many slots as fit. The `text_bytes` of each wait in RAM until its reply ends."""
    launch = subject.launch
    room = int(_RAM_SHARE * (launch.settings.machine.ram or 0) / text_bytes)
    settings = replace(launch.settings, slots=most_slots(launch, max(1, min(MAX_SLOTS, room))))
    loader, reasoning = Loader(replace(launch, settings=settings), reporter), order.reasoning
    with closing(loader.target(drafted=False)) as loaded:
        vocabulary = loaded.model.vocabulary
        prompts, stop = open_prompts(launch.target, vocabulary, order.template, reasoning, reporter)
        yield Teacher(loaded.context, subject.wiring, prompts, stop, order.max_tokens, reasoning)


def _jobs(data: Data) -> Iterator[Job]:
    """Always the same. Held-out prompts are mixed into the start, so that any run has some."""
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
