"""`localspec fit` without a MODEL."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from localspec.plan.hardware.machine import Machine
from localspec.plan.planner import Plan
from localspec.plan.ranking import Ranked
from localspec.plan.verdicts import reason
from localspec.reporting import GIB, format_memory
from localspec.ui.fit_text import context_cell, machine_line, speed_cell, speed_note
from localspec.ui.memory_bar import legend, memory_bar
from localspec.ui.terminal import plain, print_command

_ROWS = 8
_NARROWEST_BAR, _WIDEST_BAR = 6, 24
_OFFLOADED = "+"


def show_ranking(
    console: Console, machine: Machine, ranking: Sequence[Ranked], with_more_memory: Plan | None
) -> None:
    console.print(machine_line(machine))
    if ranking:
        plans = [ranked.plan for ranked in ranking[:_ROWS]]
        console.print(_table(plans, machine.budget, console.width))
        console.print(legend())
        console.print(_notes(plans, len(ranking)), style="dim")
        best = ranking[0]
        title = f"{best.entry.title or best.entry.name} (licence: {best.entry.license})"
        heading = plain(f"\nRecommended: {title}. ", "bold")
        console.print(heading, plain(reason(ranking)), sep="")
        print_command(console, str(best.plan.setup.command))
    else:
        console.print("No model of the catalog fits. `localspec fit MODEL` shows what is missing.")
    if with_more_memory and with_more_memory.wired_limit_command:
        name = with_more_memory.setup.target.name
        console.print(plain(f"{name} would fit if macOS let the GPU have more, until a restart:"))
        print_command(console, with_more_memory.wired_limit_command)


def _table(plans: Sequence[Plan], budget: int, width: int) -> Table:
    headings = ("Target", "Quant", "Drafter", "GiB", "Ctx", "Plain", "Spec.")
    rows = [
        (
            plan.setup.target.model,
            plan.setup.target.quant,
            plan.setup.drafts[0].model if plan.setup.drafts else plan.setup.draft,
            f"{plan.footprint.total / GIB:.1f}{_OFFLOADED * bool(plan.footprint.ram)}",
            context_cell(plan.max_context),
            speed_cell(plan.plain),
            speed_cell(plan.speculative),
        )
        for plan in plans
    ]
    taken = sum(max(map(len, column)) + 1 for column in zip(headings, *rows, strict=True))
    bar = min(_WIDEST_BAR, max(_NARROWEST_BAR, width - taken))
    table = Table(
        *(Column(heading, overflow="fold") for heading in headings[:3]),
        Column("Memory", no_wrap=True),
        *(Column(heading, justify="right", no_wrap=True) for heading in headings[3:]),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 1, 0, 0) if width - taken - bar > len(headings) else 0,
    )
    for plan, row in zip(plans, rows, strict=True):
        cells = list(map(plain, row))
        table.add_row(*cells[:3], memory_bar(plan.footprint, budget, bar), *cells[3:])
    return table


def _notes(plans: Sequence[Plan], fitting: int) -> str:
    context = max(plan.setup.context for plan in plans)
    notes = [f"Memory is for {context:,} tokens; Ctx is the most that fit.", speed_note(plans)]
    if ram := max(plan.footprint.ram for plan in plans):
        notes.append(f"{_OFFLOADED} With a part on the CPU, in up to {format_memory(ram)} of RAM.")
    if fitting > len(plans):
        notes.append(f"{fitting - len(plans)} more fit: see --json.")
    return " ".join(notes)
