"""The report of `localspec fit` without a MODEL."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

from localspec.plan.fit.ranking import Ranked, explain_ranking
from localspec.plan.hardware.machine import Machine
from localspec.plan.planner import PlanEstimate
from localspec.reporting import GIB, format_memory
from localspec.ui.reports.fit_parts import legend, machine_line, memory_bar, speed_cell, speed_note
from localspec.ui.terminal.console import plain, print_command, simple_table

_ROWS = 8
_NARROWEST_BAR, _WIDEST_BAR = 6, 24
_OFFLOADED = "+"


def show_ranking(
    console: Console,
    machine: Machine,
    ranking: Sequence[Ranked],
    raised: PlanEstimate | None,
) -> None:
    console.print(machine_line(machine))
    if ranking:
        estimates = [ranked.estimate for ranked in ranking[:_ROWS]]
        console.print(_table(estimates, machine.budget, console.width))
        console.print(legend())
        console.print(_notes(estimates, len(ranking)), style="dim")
        best = ranking[0]
        title = f"{best.entry.title or best.entry.name} (licence: {best.entry.license})"
        heading = plain(f"\nRecommended: {title}. ", "bold")
        console.print(heading, plain(explain_ranking(ranking)), sep="")
        print_command(console, best.estimate.plan.command)
    else:
        console.print("No model of the catalog fits. `localspec fit MODEL` shows what is missing.")
    if raised and raised.wired_limit_command:
        name = raised.plan.target.name
        console.print(plain(f"{name} would fit if macOS let the GPU have more, until a restart:"))
        print_command(console, raised.wired_limit_command)


def _table(estimates: Sequence[PlanEstimate], budget: int, width: int) -> Table:
    headings = ("Target", "Quant", "Drafter", "GiB", "Ctx", "Plain", "Spec.")
    rows = list(map(_row, estimates))
    taken = sum(max(map(len, column)) + 1 for column in zip(headings, *rows, strict=True))
    bar = min(_WIDEST_BAR, max(_NARROWEST_BAR, width - taken))
    table = simple_table(
        *(Column(heading, overflow="fold") for heading in headings[:3]),
        Column("Memory", no_wrap=True),
        *(Column(heading, justify="right", no_wrap=True) for heading in headings[3:]),
        padding=(0, 1, 0, 0) if width - taken - bar > len(headings) else 0,
    )
    for estimate, row in zip(estimates, rows, strict=True):
        cells = list(map(plain, row))
        table.add_row(*cells[:3], memory_bar(estimate.footprint, budget, bar), *cells[3:])
    return table


def _row(estimate: PlanEstimate) -> tuple[str, ...]:
    target, drafters, footprint = estimate.plan.target, estimate.plan.drafters, estimate.footprint
    drafter = drafters.specs[0].info.model if drafters.specs else drafters.main
    size = f"{footprint.total / GIB:.1f}{_OFFLOADED * bool(footprint.ram)}"
    tokens, speeds = estimate.max_context, map(speed_cell, (estimate.plain, estimate.speculative))
    context = f"{tokens // 1024}k" if tokens >= 1024 else str(tokens or "–")
    return target.model, target.quant, drafter, size, context, *speeds


def _notes(estimates: Sequence[PlanEstimate], fitting: int) -> str:
    context = max(estimate.plan.config.ctx for estimate in estimates)
    notes = [f"Memory is for {context:,} tokens; Ctx is the most that fit.", speed_note(estimates)]
    if ram := max(estimate.footprint.ram for estimate in estimates):
        notes.append(f"{_OFFLOADED} With a part on the CPU, in up to {format_memory(ram)} of RAM.")
    if fitting > len(estimates):
        notes.append(f"{fitting - len(estimates)} more fit: see --json.")
    return " ".join(notes)
