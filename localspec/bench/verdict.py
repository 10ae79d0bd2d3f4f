"""What the results say, in a sentence."""

from collections.abc import Sequence

from localspec.bench.methods import Method
from localspec.bench.results import Result
from localspec.drafters.request import AUTO, NONE
from localspec.reporting import shell_command

WORTH_HAVING = 1.03


def verdict(methods: Sequence[Method], overall: Sequence[Result], results: Sequence[Result]) -> str:
    is_concurrent = any(result.concurrency != 1 for result in results)
    if is_concurrent and any(result.method != NONE and result.speedup for result in results):
        return _under_load(results)
    by_name = {method.name: method for method in methods}
    drafted = [result for result in overall if result.method != NONE]
    if not drafted:
        return "Nothing drafted, so this is the speed of plain decoding."
    if not (timed := [result for result in drafted if result.speedup]):
        return "The replies were too short to compare: raise --max-tokens, or use other prompts."

    paying = [result for result in timed if _pays(result)]
    useless = [
        each.method for each in timed if by_name[each.method].is_one_model and not _pays(each)
    ]
    if not paying:
        best = max(timed, key=_speedup)
        advice = f", so do not use {_drafts(useless)}" if useless else ""
        return f"Speculation does not pay here: at best, {_figure(best)}{advice}."

    best = max(paying, key=_speedup)
    # Flags are worth typing only for a clear lead over the default.
    default = next((each for each in paying if each.method == AUTO), None)
    if default and not _leads(best, default):
        best = default
    chosen = by_name[best.method]
    used = {draft.info.reference for draft in chosen.drafters.specs}
    useless = [name for name in useless if not used & set(by_name[name].drafters.request.values)]
    advice = (
        "keep the default"
        if chosen.drafters.request.flags() == ["--draft", AUTO]
        else f"use {shell_command(chosen.drafters.request.flags())}"
    )
    if useless:
        advice += f", and do not use {_drafts(useless)}"
    return f"Speculation pays here: {_figure(best)}{_extremes(best, results)}, so {advice}."


def _under_load(results: Sequence[Result]) -> str:
    """`results` have a category for each number of clients."""
    drafted = sorted((each for each in results if each.method != NONE), key=_speedup)
    best = {each.concurrency or 0: each for each in sorted(drafted, key=_pays)}
    paying = [best[level] for level in sorted(best) if _pays(best[level])]
    if not paying:
        most = drafted[-1]
        return f"Speculation does not pay here: at best, {_figure(most)} with {most.category}."
    gains = ", ".join(f"{each.category} ({_speedup(each):.2f}×, {each.method})" for each in paying)
    beyond = [best[level] for level in sorted(best) if level > (paying[-1].concurrency or 0)]
    ending = f", and stops paying at {beyond[0].category}" if beyond else ""
    return f"Speculation pays here with {gains}{ending}."


def _speedup(result: Result) -> float:
    return result.speedup or 0.0


def _pays(result: Result) -> bool:
    """A method pays if it is clearly faster, and not by moving work before the first token."""
    clear = _speedup(result) - 2 * (result.spread or 0) > 1
    return clear and _speedup(result) >= WORTH_HAVING and result.request_speedup > 1


def _leads(result: Result, other: Result) -> bool:
    noise = 2 * max(result.spread or 0, other.spread or 0)
    return _speedup(result) > max(_speedup(other) + noise, _speedup(other) * WORTH_HAVING)


def _figure(result: Result) -> str:
    return (
        f"{result.method} writes at {_speedup(result):.2f}× the plain speed "
        f"({result.request_speedup:.2f}× with the prompt)"
    )


def _extremes(best: Result, results: Sequence[Result]) -> str:
    own = sorted(
        (each for each in results if each.method == best.method and each.speedup), key=_speedup
    )
    if len(own) < 2:
        return ""
    low, high = (f"{_speedup(each):.2f}× ({each.category})" for each in (own[0], own[-1]))
    return f", from {low} to {high}"


def _drafts(names: Sequence[str]) -> str:
    return f"the draft{'s' * (len(names) > 1)} {' and '.join(names)}"
