"""A report as words and rows of text, which the terminal and Markdown both show."""

from typing import NamedTuple

from localspec.bench.report import Report
from localspec.bench.results import Result
from localspec.drafters.request import NONE
from localspec.reporting import format_memory

_POSITIONS_SHOWN = 8
_DIFFERENCES_SHOWN = 8
_NOTHING = "–"


class Grid(NamedTuple):
    title: str
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    labels: int = 1


def heading(report: Report) -> list[str]:
    conditions, findings = report.conditions, report.findings
    rounds = f"{findings.rounds} round{'s' * (findings.rounds != 1)}"
    varied = f", sweep of {conditions.sweep}" if conditions.sweep else ""
    lines = [
        f"{conditions.model} on {conditions.backend}",
        f"{conditions.workload}{varied}, {rounds}, up to {conditions.max_tokens:,} tokens a reply"
        + (
            "" if conditions.sweep == "temperature" else f", temperature {conditions.temperature:g}"
        ),
    ]
    if any(case.concurrency > 1 for case in findings.cases):
        lines.append("Tokens/s are those of all clients together.")
    lines += [f"Skipped {count:,}: {reason}." for reason, count in findings.skipped.items()]
    return lines + ["Interrupted: these are the prompts that were finished."] * findings.interrupted


def speedup_text(result: Result) -> str:
    if result.speedup is None:
        return _NOTHING
    spread = "" if result.spread is None or result.method == NONE else f" ±{result.spread:.2f}"
    return f"{result.speedup:.2f}×{spread}"


def percent(share: float | None) -> str:
    return _NOTHING if share is None else f"{share:.0%}"


def rate_text(result: Result) -> str:
    return _NOTHING if result.tokens_per_second is None else f"{result.tokens_per_second:.1f}"


def summary(report: Report) -> list[Grid]:
    """Return the tables that have any rows."""
    speed = [(each.method, *_speed_cells(each)) for each in report.overall]
    cost = [(each.method, *_cost_cells(each), _memory(each)) for each in report.overall]
    grids = [
        Grid("Speed", ("Method", *_SPEED_HEADINGS), speed),
        Grid("Requests", ("Method", *_COST_HEADINGS, "Memory (est.)"), cost),
        _by_position(report),
        _differences(report),
    ]
    return [grid for grid in grids if grid.rows]


def by_category(report: Report) -> Grid:
    rows = [
        (category, each.method, *_speed_cells(each), *_cost_cells(each))
        for category in report.categories
        for each in report.results
        if each.category == category
    ]
    return Grid("By category", ("Category", "Method", *_SPEED_HEADINGS, *_COST_HEADINGS), rows, 2)


_SPEED_HEADINGS = ("Tokens/s", "Speed-up", "Accepted", "Tokens/step")
_COST_HEADINGS = ("First token", "Whole request", "As plain")


def _speed_cells(result: Result) -> tuple[str, ...]:
    accepted = percent(result.acceptance_rate)
    return rate_text(result), speedup_text(result), accepted, f"{result.tokens_per_step:.2f}"


def _cost_cells(result: Result) -> tuple[str, ...]:
    return (
        f"{result.time_to_first_token:.2f} s",
        f"{result.seconds:.2f} s, {result.request_speedup:.2f}×",
        f"{result.identical} of {result.prompts}",
    )


def _memory(result: Result) -> str:
    return f"+{format_memory(result.added_bytes)}" if result.added_bytes else _NOTHING


def _by_position(report: Report) -> Grid:
    shares = {each.method: each.acceptance_by_position for each in report.overall}
    count = min(_POSITIONS_SHOWN, max(map(len, shares.values())))
    rows = [
        (name, *(percent(own[at] if at < len(own) else None) for at in range(count)))
        for name, own in shares.items()
        if own
    ]
    return Grid(
        "Accepted, by position in the draft", ("Method", *map(str, range(1, count + 1))), rows
    )


def _differences(report: Report) -> Grid:
    """The widest margins say the most: rounding explains only narrow ones."""
    found = [(result, each) for result in report.results for each in result.differences]
    found.sort(key=lambda pair: -pair[1].margin)
    rows: list[tuple[str, ...]] = [
        (result.method, result.category, *map(str, each[:3]), f"{each.margin:.3f}")
        for result, each in found[:_DIFFERENCES_SHOWN]
    ]
    title = "First differences from plain decoding"
    if len(found) > len(rows):
        title += f" (the {len(rows)} widest margins of {len(found)})"
    return Grid(title, ("Method", "Category", "Prompt", "Turn", "Position", "Margin"), rows, 2)
