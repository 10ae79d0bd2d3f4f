"""The lines, cells and memory bars that the two reports of `localspec fit` share."""

from collections.abc import Sequence

from rich.text import Text

from localspec.plan.hardware.machine import Gpu, Machine
from localspec.plan.memory.footprint import Footprint
from localspec.plan.planner import PlanEstimate
from localspec.plan.speed.measured import Speed
from localspec.reporting import GIB, format_memory
from localspec.ui.terminal.console import plain

_MEASURED = "*"
# (label, character, colour)
_PARTS = (("weights", "█", "blue"), ("cache", "▓", "green"), ("draft", "▒", "cyan"),
          ("other", "░", "yellow"))  # fmt: skip
_FREE = "·"


def machine_line(machine: Machine) -> Text:
    budget = format_memory(machine.budget)
    if not machine.gpus:
        return plain(f"CPU, {machine.threads} threads: {budget} of RAM for models.", "bold")
    line = f"{' + '.join(map(_gpu_label, machine.gpus))}: {budget} for models"
    if machine.ram and not machine.unified:
        line += f", and {format_memory(machine.ram)} of RAM"
    return plain(f"{line}.", "bold")


def speed_cell(speed: Speed | None) -> str:
    return "–" if speed is None else f"{speed.range}{_MEASURED * speed.measured}"


def speed_note(estimates: Sequence[PlanEstimate]) -> str:
    speeds = [
        speed for estimate in estimates for speed in (estimate.plain, estimate.speculative) if speed
    ]
    note = "Speeds are estimated tokens/s in a short context"
    measured = any(speed.measured for speed in speeds)
    return f"{note}; {_MEASURED} marks those measured here." if measured else f"{note}."


def _gpu_label(gpu: Gpu) -> str:
    return f"{gpu.name}, {round(gpu.total / GIB, 1):g} GiB{' unified' * gpu.unified}"


def memory_bar(footprint: Footprint, budget: int, width: int) -> Text:
    """The whole bar is the budget, or the plan if that is larger."""
    sizes, total = footprint.within_budget, footprint.total
    cell = max(budget, total) / width
    cells = [max(1, round(size / cell)) if size else 0 for size in sizes]
    filled = max(round(total / cell), sum(map(bool, sizes)))
    cells[cells.index(max(cells))] += filled - sum(cells)  # The largest part absorbs the rounding.
    parts = [(mark * count, color) for (_, mark, color), count in zip(_PARTS, cells, strict=True)]
    return Text.assemble(*parts, (_FREE * (width - filled), "dim"))


def legend() -> Text:
    keys = (Text.assemble((mark, color), (f" {label}", "dim")) for label, mark, color in _PARTS)
    return Text("  ").join([*keys, Text(f"{_FREE} free", "dim")])
