"""What the two answers of `localspec fit` word alike."""

from collections.abc import Sequence

from rich.text import Text

from localspec.plan.hardware.machine import Gpu, Machine
from localspec.plan.planner import Plan
from localspec.plan.speed.measured import Speed
from localspec.reporting import GIB, format_memory
from localspec.ui.terminal import plain

_MEASURED = "*"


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


def speed_note(plans: Sequence[Plan]) -> str:
    speeds = [speed for plan in plans for speed in (plan.plain, plan.speculative) if speed]
    note = "Speeds are estimated tokens/s in a short context"
    measured = any(speed.measured for speed in speeds)
    return f"{note}; {_MEASURED} marks those measured here." if measured else f"{note}."


def context_cell(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens >= 1024 else str(tokens or "–")


def _gpu_label(gpu: Gpu) -> str:
    return f"{gpu.name}, {round(gpu.total / GIB, 1):g} GiB{' unified' * gpu.unified}"
