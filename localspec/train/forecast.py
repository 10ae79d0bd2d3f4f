"""How far generation will get in its time, and how much it will write."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from localspec.messages.case import Case
from localspec.train.data.features import SHARED_ROWS
from localspec.train.data.split import TeacherJob, repeat_of, source_of

Limit = Literal["time", "disk", "data"]


class Pace(NamedTuple):
    """These are seconds, as measured on the loaded target."""

    prefill: float
    """A prompt's token takes so long, or `scored_prefill` if its odds are wanted too."""
    scored_prefill: float
    step: float
    """This writes a token in each of the `slots`."""
    slots: int


class Lengths(NamedTuple):
    """These are tokens."""

    of_prompt: Callable[[Case], float]
    shared: int
    """Every prompt begins with the same so many."""
    reply: float


@dataclass(frozen=True)
class Forecast:
    sources: frozenset[int]
    """These of the prompts to learn from get a reply."""
    rows: float
    seconds: float
    limit: Limit


def forecast(
    jobs: Iterable[TeacherJob],
    lengths: Lengths,
    pace: Pace,
    seconds: float = math.inf,
    most_rows: float = math.inf,
) -> Forecast:
    """The slots are filled together and then write together, until a limit cuts them off."""
    jobs, sources, rows, spent, is_first_wave = iter(jobs), set[int](), 0.0, 0.0, True
    while (wave := list(islice(jobs, pace.slots))) and spent < seconds and rows < most_rows:
        replies = 0
        for job in wave:
            prompt = lengths.of_prompt(job.case)
            each_token = pace.scored_prefill if job.scores_prompt else pace.prefill
            if is_first_wave:  # Those that have begun take a step before each next one does.
                spent += prompt * each_token + pace.step * replies / pace.slots
            else:  # A slot still holds what all prompts share.
                spent += (prompt - lengths.shared) * each_token
            if spent >= seconds or rows + replies * lengths.reply >= most_rows:
                break
            is_first = not repeat_of(job.number)
            rows += prompt - lengths.shared if is_first else prompt % SHARED_ROWS
            replies += len(job.case.turns)
            sources.update([] if job.held_out else [source_of(job.number)])
        step = pace.step * max(replies, 1) / pace.slots
        written = min(lengths.reply, max(0.0, seconds - spent) / step)
        rows, spent, is_first_wave = rows + replies * written, spent + written * step, False
    limit: Limit = "disk" if rows >= most_rows else "time" if spent >= seconds * 0.999 else "data"
    return Forecast(frozenset(sources), min(rows, most_rows), min(spent, seconds), limit)
