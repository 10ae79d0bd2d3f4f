"""What the results say, and no more than they support."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from localspec.drafters.kinds.lookup import LOOKUP
from localspec.drafters.request import AUTO, NONE
from localspec.measure.comparison import FEWEST_SAMPLES, Interval, Outcome, compare
from localspec.measure.measurements import CaseResult
from localspec.measure.methods import FIXED_LENGTH, MethodInfo
from localspec.measure.results import Result
from localspec.reporting import counted, shell_command

_Methods = Mapping[str, MethodInfo]


class Verdict(NamedTuple):
    outcome: Outcome | None
    """This is None if nothing was asked to draft."""
    text: str


def verdict(
    methods: _Methods,
    cases: Sequence[CaseResult],
    overall: Sequence[Result],
    results: Sequence[Result],
) -> Verdict:
    is_concurrent = any(case.concurrency > 1 for case in cases)
    drafted = [each for each in (results if is_concurrent else overall) if each.outcome]
    outcomes = {each.outcome for each in drafted}
    order: tuple[Outcome, ...] = ("pays", "too few samples", "does not pay", "idle")
    outcome = next((each for each in order if each in outcomes), None)
    deciding = sorted((each for each in drafted if each.outcome == outcome), key=_speedup)
    chosen = deciding[-1] if deciding else None
    if chosen is None:
        text = "Nothing drafted, so this is the speed of plain decoding."
    elif not chosen.speedup:
        text = "The replies were too short to compare: raise --max-tokens, or use other prompts."
        return Verdict(outcome, text)
    elif outcome == "idle":
        text = f"Speculation stayed idle here, with next to nothing drafted: {_figure(chosen)}."
    elif outcome == "too few samples":
        text = _undecided(chosen, cases, is_concurrent=is_concurrent)
        if not is_concurrent and (useless := _useless(methods, drafted)):
            text += f" Either way, do not use {useless}."
    elif is_concurrent:
        text = _under_load(drafted, chosen)
    elif outcome == "pays":
        chosen, advice = _advice(methods, cases, drafted, chosen)
        text = f"Speculation pays here: {_figure(chosen)}{_extremes(chosen, results)}, so {advice}."
    else:
        text = _no_gain(methods, drafted, chosen)
    ours = next((each.method for each in drafted if each.method == AUTO), NONE)
    ours = chosen.method if chosen and outcome == "pays" else ours
    later = (*_idle(methods, overall), *_against_servers(methods, cases, ours))
    return Verdict(outcome, " ".join([text, *later]))


def ratio_text(value: float, interval: Interval | None) -> str:
    return f"{value:.2f}×" + (f" ({interval.low:.2f}–{interval.high:.2f})" if interval else "")


def _advice(
    methods: _Methods, cases: Sequence[CaseResult], drafted: Sequence[Result], best: Result
) -> tuple[Result, str]:
    """Flags are worth typing only for a clear lead over the default."""
    advised = best
    if default := next((each for each in drafted if each.method == AUTO), None):
        lead = compare(cases, best.method, AUTO, comparisons=len(drafted))
        if default.outcome in ("pays", "too few samples") and not (lead and lead.outcome == "pays"):
            advised, best = default, default if default.outcome == "pays" else best
    method = methods[advised.method]
    is_default = method.flags == ("--draft", AUTO)
    advice = "keep the default" if is_default else f"use {shell_command(method.flags)}"
    if useless := _useless(methods, drafted, besides=method.drafters):
        advice += f", and do not use {useless}"
    return best, advice


def _no_gain(methods: _Methods, drafted: Sequence[Result], best: Result) -> str:
    advice = f", so do not use {useless}" if (useless := _useless(methods, drafted)) else ""
    if best.interval and best.interval.low > 1 > best.request_speedup:
        return (
            f"Speculation does not pay on replies this short: {_figure(best)}, because of what it "
            "does before the first token. A higher --max-tokens measures longer replies."
        )
    tried = [each.method for each in drafted if each.outcome != "idle"]
    scope = f" with {' or '.join(tried)}" if len(tried) < len(drafted) else ""
    return f"Speculation does not pay here{scope}: at best, {_figure(best)}{advice}."


def _undecided(best: Result, cases: Sequence[CaseResult], *, is_concurrent: bool) -> str:
    rounds = 1 + max(case.round for case in cases)
    load = f" with {best.category}" if is_concurrent else ""
    wanted = max(3, 2 * rounds, -(-2 * FEWEST_SAMPLES * rounds // best.samples))
    return (
        f"Speculation is undecided here, with too few samples: {_figure(best)}{load}, over "
        f"{counted(best.samples, 'sample')}. Try --repeat {wanted}, or more prompts."
    )


def _under_load(drafted: Sequence[Result], best: Result) -> str:
    """The results have a category for each number of clients, and one method that drafts."""
    if best.outcome != "pays":
        return f"Speculation does not pay here: at best, {_figure(best)} with {best.category}."
    levels = sorted(drafted, key=lambda each: each.concurrency or 0)
    gains = (
        f"{each.category}, at {ratio_text(_speedup(each), each.interval)}"
        for each in levels
        if each.outcome == "pays"
    )
    text = f"Speculation pays here with {'; '.join(gains)}."
    for outcome, words in (
        ("does not pay", "It gains nothing"),
        ("idle", "It stays idle"),
        ("too few samples", "There are too few samples to tell"),
    ):
        if others := [each.category for each in levels if each.outcome == outcome]:
            text += f" {words} with {' or '.join(others)}."
    return text


def _idle(methods: _Methods, overall: Sequence[Result]) -> Iterator[str]:
    """A drafter is judged in the first method that has it, where it is most nearly alone."""
    judged = set[str]()
    for result in overall:
        for drafter, reason in result.idle.items():
            if drafter not in judged:
                subject = "Lookup" if drafter == LOOKUP else f"The draft {drafter}"
                is_free = "--draft-tokens" not in methods[result.method].flags and drafter != LOOKUP
                forced = f" --draft-tokens {FIXED_LENGTH} measures it anyway." if is_free else ""
                yield f"{subject} stayed idle, because {reason}.{forced}"
        judged.update(methods[result.method].drafters)


def _against_servers(methods: _Methods, cases: Sequence[CaseResult], ours: str) -> Iterator[str]:
    servers = [name for name, method in methods.items() if method.server]
    for name in servers:
        if ratio := compare(cases, ours, name, comparisons=len(servers)):
            doubt = ", on too few samples"
            if interval := ratio.interval:
                doubt = (
                    ", which is no clear difference" if interval.low <= 1 <= interval.high else ""
                )
            yield (
                f"Against {name}, {'plain decoding' if ours == NONE else ours} writes at "
                f"{ratio_text(ratio.value, ratio.interval)}{doubt}."
            )


def _useless(methods: _Methods, drafted: Sequence[Result], besides: Sequence[str] = ()) -> str:
    """Name the drafts that were tried alone, and were shown to gain nothing."""
    names = [
        each.method
        for each in drafted
        if each.outcome == "does not pay"
        and methods[each.method].drafters == (each.method,)
        and each.method not in (LOOKUP, *besides)
    ]
    noun = "the drafts" if len(names) > 1 else "the draft"
    return f"{noun} {' and '.join(names)}" if names else ""


def _speedup(result: Result) -> float:
    return result.speedup or 0.0


def _figure(result: Result) -> str:
    return (
        f"{result.method} writes at {ratio_text(_speedup(result), result.interval)} the plain "
        f"speed, or {result.request_speedup:.2f}× with the prompt"
    )


def _extremes(best: Result, results: Sequence[Result]) -> str:
    own = sorted(
        (each for each in results if each.method == best.method and each.speedup), key=_speedup
    )
    if len(own) < 2:
        return ""
    low, high = (f"{_speedup(each):.2f}× ({each.category})" for each in (own[0], own[-1]))
    return f", from {low} to {high}"
