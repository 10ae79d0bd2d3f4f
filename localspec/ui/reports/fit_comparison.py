"""The report of `localspec fit MODEL`."""

from collections.abc import Callable, Sequence

from rich.console import Console
from rich.table import Column, Table

from localspec.drafters.head_spec import HeadSpec
from localspec.drafters.request import NONE, DraftPlan
from localspec.plan.hardware.machine import Machine
from localspec.plan.memory.footprint import Footprint
from localspec.plan.messages import WIRED_LIMIT_HELPS, describe_change, shortfall, speed_cost
from localspec.plan.planner import PlanEstimate
from localspec.reporting import format_memory
from localspec.ui.reports.fit_parts import legend, machine_line, memory_bar, speed_cell, speed_note
from localspec.ui.terminal.console import plain, print_command, simple_table

_BAR = 12
_ROWS: tuple[tuple[str, Callable[[Footprint], int]], ...] = (
    ("Weights", lambda footprint: footprint.weights),
    ("KV cache", lambda footprint: footprint.kv_cache),
    ("Recurrent state", lambda footprint: footprint.recurrent_state),
    ("Compute", lambda footprint: footprint.compute),
    ("Draft", lambda footprint: footprint.draft),
    ("Overhead", lambda footprint: footprint.overhead),
    ("Outside budget", lambda footprint: -footprint.host),
)


def show_comparison(console: Console, estimates: Sequence[PlanEstimate]) -> None:
    asked, *others = estimates
    machine, config = asked.plan.machine, asked.plan.config
    columns = estimates if asked.fits else [asked]
    console.print(machine_line(machine))
    console.print(_breakdown(columns, machine))
    console.print(legend())
    basis = "llama.cpp's dry run" if asked.dry_run else "formulas"
    setting = f"{config.ctx:,} tokens of {config.kv_type} cache"
    setting += f" in each of {config.parallel} slots" * (config.parallel > 1)
    console.print(f"For {setting}, by {basis}. {speed_note(estimates)}\n", style="dim")
    if asked.fits:
        _show_fitting(console, asked, others)
    else:
        _show_fallbacks(console, asked, others)


def _show_fitting(console: Console, asked: PlanEstimate, others: Sequence[PlanEstimate]) -> None:
    spare = format_memory(asked.plan.machine.budget - asked.footprint.total)
    console.print(f"It fits, with {spare} to spare{_ram_note(asked)}.", style="bold green")
    print_command(console, asked.plan.command)
    for estimate in others:
        console.print(plain(f"Or with {describe_change(asked.plan, estimate.plan)}:"))
        print_command(console, estimate.plan.command)


def _show_fallbacks(console: Console, asked: PlanEstimate, others: Sequence[PlanEstimate]) -> None:
    console.print(plain("It does not fit. ", "bold red"), plain(shortfall(asked)), sep="")
    if asked.wired_limit_command:
        console.print(WIRED_LIMIT_HELPS)
        print_command(console, asked.wired_limit_command)
    for estimate in others:
        change = describe_change(asked.plan, estimate.plan)
        speed = estimate.speculative or estimate.plain
        cost = f"{speed_cell(speed)} tokens/s{speed_cost(asked.plain, estimate.plain)}"
        memory = f"{format_memory(estimate.footprint.total)}{_ram_note(estimate)}"
        console.print(plain(f"With {change} ({memory}; {cost}):"))
        print_command(console, estimate.plan.command)
    if not others and not asked.wired_limit_command:
        console.print("No setting makes it fit. `localspec fit` lists the models that do.")


def _drafter(drafters: DraftPlan) -> str:
    """A head that is not downloaded yet goes by its kind, which is shorter than its file's name."""
    if drafters.specs and isinstance(spec := drafters.specs[0], HeadSpec) and not spec.info.gguf:
        return spec.kind
    return (*drafters.names, NONE)[0]


def _signed(size: int) -> str:
    return "-" * (size < 0) + format_memory(abs(size)) if size else "–"


def _ram_note(estimate: PlanEstimate) -> str:
    return f", and {format_memory(estimate.footprint.ram)} in RAM" if estimate.footprint.ram else ""


def _breakdown(estimates: Sequence[PlanEstimate], machine: Machine) -> Table:
    name = estimates[0].plan.target.name
    quants = [estimate.plan.target.quant for estimate in estimates]
    table = simple_table(
        Column(plain(name.removesuffix(f":{quants[0]}")), overflow="fold"),
        *(Column(plain(quant), justify="right", overflow="fold") for quant in quants),
        padding=(0, 0, 0, 1),
        pad_edge=False,
    )

    def add(label: str, cell: Callable[[PlanEstimate], str], style: str = "") -> None:
        table.add_row(label, *(plain(cell(each)) for each in estimates), style=style)

    add("Drafter", lambda each: _drafter(each.plan.drafters))
    for label, size in _ROWS:
        if any(sizes := [size(each.footprint) for each in estimates]):
            table.add_row(label, *map(_signed, sizes))
    add("Total", lambda each: format_memory(each.footprint.total), "bold")
    table.add_row("", *(memory_bar(each.footprint, machine.budget, _BAR) for each in estimates))
    if any(each.snapshots for each in estimates):
        add("State snapshots", lambda each: str(each.snapshots or "–"))
    add(
        "Longest context",
        lambda each: f"{each.max_context:,}" if each.max_context else "–",
    )
    add("Plain", lambda each: speed_cell(each.plain))
    add("Speculative", lambda each: speed_cell(each.speculative))
    return table
