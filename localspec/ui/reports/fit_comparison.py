"""The report of `localspec fit MODEL`."""

from collections.abc import Callable, Sequence

from rich.console import Console
from rich.table import Column, Table

from localspec.drafters.head_spec import HeadSpec
from localspec.drafters.request import NONE, DraftPlan
from localspec.plan.hardware.machine import Machine
from localspec.plan.memory.footprint import Footprint
from localspec.plan.messages import (
    WIRED_LIMIT_HELPS,
    describe_change,
    describe_devices,
    gpu_label,
    shortfall,
)
from localspec.plan.planner import PlanEstimate
from localspec.reporting import format_memory
from localspec.ui.reports.fit_parts import legend, machine_line, memory_bar, speed_cell, speed_note
from localspec.ui.terminal.console import make_report_console, plain, print_command, simple_table

_BAR = 12
_ON_A_CPU = {"Buffers and driver": "Buffers", "Not on the GPU": "Not loaded"}
_HEAD_NOTE = "A head is a small network that drafts tokens."
_HOST_NOTE = "Embeddings and the tokenizer stay in RAM."
_IMAGE_NOTES = {
    "cpu": "Images are read on the CPU.",
    "off": "It has no room to read images, unless --images on makes some.",
}
_ROWS: tuple[tuple[str, Callable[[Footprint], int]], ...] = (
    ("Weights", lambda footprint: footprint.weights),
    ("Context cache", lambda footprint: footprint.kv_cache + footprint.recurrent_state),
    ("Drafting", lambda footprint: footprint.draft),
    ("Reading images", lambda footprint: footprint.projector),
    ("Buffers and driver", lambda footprint: footprint.compute + footprint.overhead),
    ("Not on the GPU", lambda footprint: -footprint.host),
)


def show_comparison(estimates: Sequence[PlanEstimate]) -> None:
    console = make_report_console()
    asked, *others = estimates
    machine, config = asked.plan.machine, asked.plan.config
    columns = estimates if asked.fits else [asked]
    console.print(machine_line(machine))
    console.print(_breakdown(columns, machine))
    console.print(legend())
    basis = "llama.cpp's dry run" if asked.dry_run else "formulas"
    setting = f"{config.ctx:,} tokens of {config.kv_type} cache"
    setting += f" in each of {config.parallel} slots" * (config.parallel > 1)
    notes = [f"For {setting}, by {basis}."]
    notes += [_HEAD_NOTE] * any(isinstance(it, HeadSpec) for it in asked.plan.drafters.specs)
    notes += [_IMAGE_NOTES[place]] if (place := _images_elsewhere(asked)) else []
    notes += [_HOST_NOTE] * bool(asked.footprint.host and machine.gpus)
    notes += [speed_note(estimates)] * any(estimate.fits for estimate in estimates)
    console.print(f"{' '.join(notes)}\n", style="dim")
    if asked.fits:
        _show_fitting(console, asked, others)
    else:
        _show_fallbacks(console, asked, others)


def _show_fitting(console: Console, asked: PlanEstimate, others: Sequence[PlanEstimate]) -> None:
    spare = format_memory(asked.plan.machine.budget - asked.footprint.total)
    console.print(f"It fits, with {spare} to spare{_ram_note(asked)}.", style="bold green")
    if len(asked.plan.machine.gpus) > 1:
        console.print(plain(describe_devices(asked.settled)))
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
        cost = f"about {speed_cell(speed)} tokens/s"
        memory = f"{format_memory(estimate.footprint.total)}{_ram_note(estimate)}"
        console.print(plain(f"With {change} ({memory}; {cost}):"))
        print_command(console, estimate.plan.command)
    if not others and not asked.wired_limit_command:
        console.print("No setting makes it fit. `localspec fit` lists the models that do.")


def _images_elsewhere(estimate: PlanEstimate) -> str | None:
    place = estimate.settled.config.images if estimate.plan.projector else None
    return place if place == "off" or estimate.settled.reads_images_beside_gpu else None


def _drafter(drafters: DraftPlan) -> str:
    if drafters.specs and isinstance(spec := drafters.specs[0], HeadSpec):
        return f"{spec.title} head"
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
            label = label if machine.gpus else _ON_A_CPU.get(label, label)
            table.add_row(label, *map(_signed, sizes))
    add("Total", lambda each: format_memory(each.footprint.total), "bold")
    table.add_row("", *(memory_bar(each.footprint, machine.budget, _BAR) for each in estimates))
    for index in range(len(machine.gpus)) if len(machine.gpus) > 1 else ():
        sizes = [each.footprint.by_gpu[index] for each in estimates]
        table.add_row(plain(f"On {gpu_label(machine, index)}"), *map(_signed, sizes))
    add("Longest context", lambda each: f"{each.max_context:,}" if each.max_context else "–")
    if estimates[0].fits:
        add("Tokens/s", lambda each: speed_cell(each.plain))
        add("With drafts", lambda each: speed_cell(each.speculative))
    return table
