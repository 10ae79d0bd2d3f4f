"""Plans in sentences."""

from collections.abc import Sequence

from localspec.models.checked import HEAD_KINDS
from localspec.models.shape import Shape
from localspec.plan.hardware.machine import Machine
from localspec.plan.memory.footprint import first_gpu_layer
from localspec.plan.planner import Plan
from localspec.plan.ranking import READING_SPEED, Ranked
from localspec.plan.settings import DEFAULT_KV_TYPE, Settings
from localspec.plan.speed.measured import Speed
from localspec.reporting import format_memory

WIRED_LIMIT_HELPS = "It fits as it is if macOS lets the GPU have more, until a restart:"
_NOTABLE_SLOWDOWN = 0.9
_SHORT_CONTEXT = 512


def shortfall(plan: Plan, machine: Machine) -> str:
    setup, footprint = plan.setup, plan.footprint
    needed, free, place = footprint.total, machine.budget, "GPU memory" if machine.gpus else "RAM"
    if needed <= free:
        needed, free, place = footprint.ram_needed(machine), machine.ram or 0, "RAM"
    names = " with ".join(model.name for model in (setup.target, *setup.drafts))
    return (
        f"{names} needs {format_memory(needed)} of {place} at a context of {setup.context:,}, "
        f"{format_memory(needed - free)} more than is free."
    )


def speed_cost(before: Speed, after: Speed) -> str:
    share = after.range.middle / before.range.middle
    return f", at an estimated {share:.0%} of the speed" if share < _NOTABLE_SLOWDOWN else ""


def what_to_lower(shape: Shape, settings: Settings, *, is_draft: bool) -> str:
    """When an allocation fails although the plan fitted."""
    flags = ["--draft lookup"] * is_draft
    flags += [f"--ctx {settings.context // 2}"] * (settings.context > _SHORT_CONTEXT)
    flags += ["--kv-type q8_0"] * (settings.kv_type == DEFAULT_KV_TYPE)
    if settings.machine.gpus and shape.experts and settings.placement.cpu_experts < shape.layers:
        flags.append(f"--cpu-experts {(settings.placement.cpu_experts + shape.layers + 1) // 2}")
    elif settings.machine.gpus:
        on_gpu = shape.layers - first_gpu_layer(shape.layers, settings.placement)
        flags.append(f"--gpu-layers {on_gpu * 3 // 4}")
    return f"Close other programs, or try {' or '.join([*flags, 'a smaller quant'])}."


def reason(ranking: Sequence[Ranked]) -> str:
    """Why the first is first."""
    best = ranking[0]
    ablest = max(ranking, key=lambda ranked: ranked.capability)
    if ablest is best:
        model = "Of the models that fit, it ranks highest by size and age."
    else:
        speed = ablest.plan.plain.range
        drawback = f"at {speed} tokens/s without drafts"
        if speed.middle >= READING_SPEED:
            drawback = f"as {ablest.plan.setup.target.quant} and {drawback}"
        model = f"{ablest.entry.name} is larger or newer and fits too, but {drawback}."
    return f"{model} {_quant_reason(best)} {_drafter_reason(best)}"


def _quant_reason(ranked: Ranked) -> str:
    quant, context = ranked.plan.setup.target.quant, ranked.plan.max_context
    return f"{quant} leaves room for {context:,} tokens."


def _drafter_reason(ranked: Ranked) -> str:
    setup = ranked.plan.setup
    if setup.drafts:
        head, size = setup.drafts[0].head, format_memory(ranked.plan.footprint.draft)
        drafter = f"Its {HEAD_KINDS[head.kind]} head" if head else "The draft"
        return f"{drafter} adds {size}, and should pay."
    if not setup.lookup:
        return "Drafting is off."
    if ranked.entry.drafts or ranked.entry.heads:
        return "Lookup drafts alone: another drafter would not be worth its memory."
    return "Lookup drafts for it, and needs no download."
