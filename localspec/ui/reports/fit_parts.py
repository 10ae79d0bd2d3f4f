"""The lines, cells and memory bars that the two reports of `localspec fit` share."""

from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from localspec.plan.hardware.machine import Gpu, Machine
from localspec.plan.memory.footprint import Footprint
from localspec.plan.planner import PlanEstimate
from localspec.plan.speed.measured import Speed
from localspec.plan.speed.plain import round_speed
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
    counts = Counter(map(_gpu_label, machine.gpus))
    labels = (f"{count}× {label}" if count > 1 else label for label, count in counts.items())
    line = f"{' + '.join(labels)}: {budget} for models"
    if machine.ram and not machine.unified:
        line += f", and {format_memory(machine.ram)} of RAM"
    return plain(f"{line}.", "bold")


def speed_cell(speed: Speed | None) -> str:
    """Show the middle of the range. --json has its ends."""
    if speed is None:
        return "–"
    return round_speed(speed.range.middle) + (_MEASURED if speed.measured else "")


def speed_note(estimates: Sequence[PlanEstimate]) -> str:
    speeds = [
        speed for estimate in estimates for speed in (estimate.plain, estimate.speculative) if speed
    ]
    note = "Speeds are estimated, for a short context"
    if guessed := {gpu.bandwidth[0] for gpu in estimates[0].plan.machine.gpus if gpu.is_assumed}:
        figures = " and ".join(f"{gbps:.0f}" for gbps in sorted(guessed))
        note += f" and a typical {figures} GB/s (see --bandwidth)"
    measured = any(speed.measured for speed in speeds)
    return f"{note}; {_MEASURED} marks those measured here." if measured else f"{note}."


def _gpu_label(gpu: Gpu) -> str:
    size = gpu.free if gpu.is_remote else gpu.total
    return f"{gpu.name}, {round(size / GIB, 1):g} GiB{' unified' if gpu.unified else ''}"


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
