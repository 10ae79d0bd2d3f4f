"""How much of the data the time allows, from a brief timing of the loaded target."""

import math
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from statistics import fmean

import numpy as np

from localspec.engine.decoder import shared_prefix
from localspec.messages.case import Case
from localspec.reporting import format_size
from localspec.train.config import GENERATION_SHARE, TimeBudget, TrainConfig
from localspec.train.data.split import repeat_of, source_of
from localspec.train.forecast import Lengths, Limit, forecast
from localspec.train.plan import text_bytes
from localspec.train.stages.agenda import Agenda
from localspec.train.stages.teacher import Teacher

_SAMPLED_PROMPTS, _TELLING_REPLIES = 48, 64


@dataclass(frozen=True)
class Outlook:
    prompts: int
    prompts_used: int
    feature_bytes: int
    limit: Limit
    seconds: float
    """Generation may take so long."""
    minutes_for_all: int

    @property
    def text(self) -> str:
        size = f"with about {format_size(self.feature_bytes)} of features"
        if self.prompts_used >= self.prompts:
            return f"The time allows all {self.prompts:,} prompts to learn from, {size}."
        share = f"about {self.prompts_used:,} of the {self.prompts:,} prompts to learn from"
        if self.limit == "disk":
            return f"The disk allows {share}, {size}. --disk sets that limit."
        needs = f" All would take about --minutes {self.minutes_for_all:,}." * (
            self.limit == "time"
        )
        return f"The time allows {share}, {size}.{needs}"


def look_ahead(
    teacher: Teacher, agenda: Agenda, config: TrainConfig, time_budget: TimeBudget
) -> Outlook:
    lengths, text = _lengths(teacher, agenda, config.max_tokens)
    pace = teacher.pace(text)
    earlier = agenda.seconds
    seconds = time_budget.for_generation(earlier) or time_budget.for_generation(0)
    room = max(0, agenda.budget // agenda.row_bytes - agenda.stored_rows)
    expected = forecast(agenda.jobs(), lengths, pace, seconds, room)
    answered = {source_of(sample.job) for sample in agenda.samples if not sample.held_out}
    once_each = agenda.not_done(agenda.data.jobs(repeats=1))
    needed = earlier + forecast(once_each, lengths, pace).seconds
    return Outlook(
        prompts=len(agenda.data.training),
        prompts_used=len(answered | expected.sources),
        feature_bytes=round((agenda.stored_rows + expected.rows) * agenda.row_bytes),
        limit=expected.limit,
        seconds=seconds,
        minutes_for_all=math.ceil(max(needed / GENERATION_SHARE / 60, config.minutes * 1.1)),
    )


def _lengths(teacher: Teacher, agenda: Agenda, max_tokens: int) -> tuple[Lengths, list[int]]:
    """Fit tokens to bytes on a sample of the prompts, and return the tokens of one of them too."""
    cases = (source.case for source in agenda.data.training)
    built = ((case, it.prompt) for case in cases if (it := teacher.prepare(case)))
    sample = list(islice(built, _SAMPLED_PROMPTS))
    texts = [tokens for _, tokens in sample]
    shared = len(reduce(lambda one, other: one[: shared_prefix(one, other)], texts))
    least, most = min(map(len, texts)), max(map(len, texts))
    sizes = [text_bytes(case) for case, _ in sample]
    mean_size, mean_length = fmean(sizes), fmean(map(len, texts))
    slope = max(0.0, (mean_length - least) / (mean_size - min(sizes) or 1))

    def of_prompt(case: Case) -> float:
        return float(np.clip(mean_length + slope * (text_bytes(case) - mean_size), least, most))

    # Only a later reply's scored rows are the reply's alone.
    replies = [each.scored for each in agenda.samples if each.held_out or repeat_of(each.job)]
    reply = fmean(replies) if len(replies) >= _TELLING_REPLIES else max_tokens
    return Lengths(of_prompt, min(shared, least - 1), reply), list(texts[0])
