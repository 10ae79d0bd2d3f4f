"""How much of the data the time allows, from a brief timing of the loaded target."""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from statistics import fmean
from typing import Literal, NamedTuple

from localspec.engine.decoder import shared_prefix
from localspec.messages.case import Case
from localspec.reporting import format_size
from localspec.train.config import GENERATION_SHARE, TimeBudget, TrainConfig
from localspec.train.data.features import SHARED_ROWS, rows_used
from localspec.train.data.split import TeacherJob, repeat_of, source_of
from localspec.train.stages.agenda import Agenda
from localspec.train.stages.teacher import Pace, Teacher

_SAMPLED_PROMPTS = 48


class Lengths(NamedTuple):
    """These are in tokens. The prompts are shuffled, so their mean stands for each."""

    prompt: float
    shared: int
    """Every prompt begins with the same so many."""
    reply: int


class Forecast(NamedTuple):
    sources: set[int]
    """These of the prompts to learn from get a reply."""
    rows: float
    seconds: float
    limit: Literal["time", "disk", "data"]


class Outlook(NamedTuple):
    text: str
    prompts_used: int
    feature_bytes: int
    seconds: float
    """Generation may take so long."""


def look_ahead(
    teacher: Teacher, agenda: Agenda, config: TrainConfig, time_budget: TimeBudget
) -> Outlook:
    requests = filter(None, (teacher.prepare(source.case) for source in agenda.data.training))
    texts = [request.prompt for request in islice(requests, _SAMPLED_PROMPTS)]
    prefix = reduce(lambda one, other: one[: shared_prefix(one, other[:-1])], texts)
    lengths = Lengths(fmean(map(len, texts)), len(prefix), config.max_tokens)
    pace, stored_rows = teacher.pace(texts[0]), rows_used(agenda.samples)
    room = max(0, agenda.budget // agenda.row_bytes - stored_rows)
    seconds = time_budget.for_generation(agenda.seconds) or time_budget.for_generation(0)
    expected = forecast(agenda.jobs(), lengths, pace, seconds, room)

    answered = {source_of(sample.job) for sample in agenda.samples if not sample.held_out}
    used, prompts = len(answered | expected.sources), len(agenda.data.training)
    size = round((stored_rows + expected.rows) * agenda.row_bytes)
    share = f"all {prompts:,}" if used >= prompts else f"about {used:,} of the {prompts:,}"
    allowed = f"{share} prompts to learn from, with about {format_size(size)} of features"
    text = f"The time allows {allowed}."
    if used < prompts and expected.limit == "disk":
        text = f"The disk allows {allowed}. --disk sets that limit."
    elif used < prompts and expected.limit == "time":
        once_each = agenda.not_done(agenda.data.jobs(repeats=1))
        needed = agenda.seconds + forecast(once_each, lengths, pace).seconds
        minutes = math.ceil(max(needed / GENERATION_SHARE / 60, config.minutes * 1.1))
        text += f" All would take about --minutes {minutes:,}."
    return Outlook(text, used, size, seconds)


def forecast(
    jobs: Iterator[TeacherJob],
    lengths: Lengths,
    pace: Pace,
    seconds: float = math.inf,
    most_rows: float = math.inf,
) -> Forecast:
    """The slots are filled together and then write together, until a limit cuts them off."""
    sources, rows, spent = set[int](), 0.0, 0.0
    unshared, prefilled = lengths.prompt - lengths.shared, lengths.prompt
    unstored = min(lengths.prompt, SHARED_ROWS / 2)  # A repeat stores only the last, partial block.
    while (wave := list(islice(jobs, pace.slots))) and spent < seconds and rows < most_rows:
        replies = 0
        for job in wave:
            spent += prefilled * (pace.scored_prefill if job.scores_prompt else pace.prefill)
            if spent >= seconds or rows + replies * lengths.reply >= most_rows:
                break
            rows += unstored if repeat_of(job.number) else unshared
            replies += len(job.case.turns) if isinstance(job.case, Case) else 1
            if not job.held_out:
                sources.add(source_of(job.number))
        step = pace.step * max(replies, 1) / pace.slots
        written = min(lengths.reply, max(0.0, seconds - spent) / step)
        rows += replies * written
        spent += written * step
        prefilled = unshared  # From now on, each slot holds what all prompts share.
    if rows >= most_rows:
        return Forecast(sources, most_rows, spent, "disk")
    return Forecast(sources, rows, spent, "time" if spent >= seconds * 0.999 else "data")
