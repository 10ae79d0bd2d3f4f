"""From the measurements to the figures of each method, in each category and over all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean, geometric_mean, stdev

import numpy as np

from localspec.bench.measurements import CaseResult, Difference, MethodResult
from localspec.drafters.request import NONE
from localspec.engine.events import Statistics

ALL = "all"
_STRETCH_TOKENS = 16


@dataclass(frozen=True)
class Result:
    """These are the fields of `bench --json`. A rate is None if no reply had a second token."""

    method: str
    category: str
    prompts: int
    tokens_per_second: float | None
    speedup: float | None
    spread: float | None
    """This is the standard error of the speed-up, between stretches of the replies."""
    acceptance_rate: float | None
    acceptance_by_position: tuple[float, ...]
    tokens_per_step: float
    time_to_first_token: float
    seconds: float
    request_speedup: float
    added_bytes: int
    identical: int
    """So many of the prompts had the plain reply, at every turn and in every round."""
    differences: tuple[Difference, ...]
    concurrency: int | None
    """This is None if the result pools several levels."""


def measure(method: str, category: str, cases: Sequence[CaseResult], added_bytes: int) -> Result:
    replies, plain = ([case.replies[name] for case in cases] for name in (method, NONE))
    total, plain_total = (
        Statistics.total([reply.statistics for reply in each]) for each in (replies, plain)
    )
    rate, plain_rate = total.tokens_per_second, plain_total.tokens_per_second
    speedup = rate / plain_rate if rate and plain_rate else None
    ratios = [ratio for pair in zip(plain, replies, strict=True) for ratio in _log_ratios(*pair)]
    error = stdev(ratios) / math.sqrt(len(ratios)) if len(ratios) > 1 else None
    differences = tuple(dict.fromkeys(filter(None, (case.difference(method) for case in cases))))
    prompts = {(case.category, case.prompt) for case in cases}
    differing = {(case.category, case.prompt) for case in cases if case.difference(method)}
    prefill, plain_prefill = (
        sum(reply.prefill_seconds for reply in each) for each in (replies, plain)
    )
    levels = {case.concurrency for case in cases}
    return Result(
        method=method,
        category=category,
        prompts=len(prompts),
        tokens_per_second=rate or None,
        speedup=speedup,
        spread=None if error is None or speedup is None else speedup * error,
        acceptance_rate=total.acceptance_rate,
        acceptance_by_position=_by_position(replies),
        tokens_per_step=total.tokens_per_step,
        time_to_first_token=(prefill + total.time_to_first_token) / len(replies),
        seconds=(prefill + total.seconds) / len(replies),
        request_speedup=(plain_prefill + plain_total.seconds) / (prefill + total.seconds),
        added_bytes=added_bytes,
        identical=len(prompts - differing),
        differences=differences,
        concurrency=levels.pop() if len(levels) == 1 else None,
    )


def overall(categories: Sequence[Result], cases: Sequence[CaseResult]) -> Result:
    """Pool one method's results. Speeds are geometric means, so each category counts alike."""
    pooled = measure(categories[0].method, ALL, cases, categories[0].added_bytes)
    timed = [(each.tokens_per_second, each.speedup, each.spread) for each in categories]
    pairs = [(rate, speedup) for rate, speedup, _ in timed if rate and speedup]
    if not pairs:
        return pooled
    rate, speedup = (geometric_mean(column) for column in zip(*pairs, strict=True))
    variances = [(spread / each) ** 2 for _, each, spread in timed if each and spread is not None]
    return replace(
        pooled,
        tokens_per_second=rate,
        speedup=speedup,
        spread=speedup * math.sqrt(fmean(variances) / len(pairs)) if variances else None,
        request_speedup=geometric_mean(each.request_speedup for each in categories),
    )


def _log_ratios(plain: MethodResult, reply: MethodResult) -> list[float]:
    """Return the log of the speed-up in each stretch that both replies reach."""
    length = min(len(plain.tokens), len(reply.tokens))
    if length < 2:
        return []
    edges = np.linspace(1, length, 1 + max(1, length // _STRETCH_TOKENS))

    def seconds(of: MethodResult) -> np.ndarray:
        steps = [step for step in of.steps if step.tokens]
        written = list(accumulate(step.tokens for step in steps))
        return np.diff(np.interp(edges, written, [step.elapsed for step in steps]))

    return [float(ratio) for ratio in np.log(seconds(plain) / seconds(reply))]


def _by_position(replies: Sequence[MethodResult]) -> tuple[float, ...]:
    """For each position, return the share of the drafts that were accepted up to there."""
    drafts = [(len(step.drafted), len(step.accepted)) for reply in replies for step in reply.steps]
    return tuple(
        fmean(accepted > position for length, accepted in drafts if length > position)
        for position in range(max(length for length, _ in drafts))
    )
