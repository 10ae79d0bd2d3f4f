"""The best way to run each model of the catalog, best first. docs/fit.md states the rule."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from localspec.config import LoadConfig
from localspec.drafters.head_spec import HeadSpec
from localspec.drafters.request import DraftRequest
from localspec.drafters.resolve import DraftAccess, resolve_drafters
from localspec.errors import CacheTypeError
from localspec.models.catalog.entries import Entry, load_catalog
from localspec.models.gguf.weights import active_billions, quant_bits
from localspec.models.info import ModelInfo
from localspec.plan.fallbacks import experts_on_cpu, first_fitting, has_only_mtp
from localspec.plan.hardware.machine import Machine
from localspec.plan.load_plan import LoadPlan
from localspec.plan.planner import PlanEstimate, Planner
from localspec.reporting import Reporter, format_memory

READING_SPEED = 15  # tokens per second
_QUALITY_BY_BITS = {1: 0.3, 2: 0.5, 3: 0.72, 4: 0.9, 5: 0.95}
_QUALITY_BY_NAME = {"Q4_0": 0.85, "IQ4_XS": 0.85, "MXFP4": 1.0}  # Models are trained in MXFP4.
_DOUBLING_MONTHS = 12


@dataclass(frozen=True)
class Ranked:
    entry: Entry
    estimate: PlanEstimate
    capability: float


def rank(request: DraftRequest, config: LoadConfig, machine: Machine) -> list[Ranked]:
    planner, entries = Planner(), load_catalog().entries.values()
    newest = max((_month(entry) or 0 for entry in entries), default=0)
    best: list[tuple[float, Entry, LoadPlan, float]] = []
    for entry in entries:
        if entry.shape is None or ("ctx" in config.given and entry.shape.context < config.ctx):
            continue
        age = newest - (_month(entry) or newest)
        size = math.sqrt(entry.shape.billions * active_billions(entry.shape))
        capability = size / 2 ** (age / _DOUBLING_MONTHS)
        with suppress(CacheTypeError):
            plans = _fitting(planner, entry, request, config, machine)
            if merits := [(_merit(planner, plan), plan) for plan in plans]:
                merit, plan = max(merits, key=lambda each: each[0])
                best.append((capability * merit, entry, plan, capability))
    best.sort(key=lambda each: -each[0])
    return [
        Ranked(entry, planner.estimate(plan), capability) for _, entry, plan, capability in best
    ]


def best_with_wired_limit(
    request: DraftRequest, config: LoadConfig, machine: Machine
) -> PlanEstimate | None:
    """Return the plan that would come first if a Mac's GPU could take more, unless it fits now."""
    raised = machine.with_highest_wired_limit()
    if not (ranking := rank(request, config, raised) if raised else []):
        return None
    estimate = Planner().estimate(replace(ranking[0].estimate.plan, machine=machine))
    return None if estimate.fits else estimate


def _merit(planner: Planner, plan: LoadPlan) -> float:
    plain, speculative = planner.speeds(plan)
    speed, quant = (speculative or plain).range.middle, plan.target.quant
    by_bits = _QUALITY_BY_BITS.get(quant_bits(quant), 1.0)
    quality = _QUALITY_BY_NAME.get(quant.removeprefix("UD-"), by_bits)
    # Hard text gains nothing from drafting, and must still be readable.
    return quality * math.pow(speed, 0.25) * min(1.0, plain.range.middle / READING_SPEED) ** 2


def _fitting(
    planner: Planner, entry: Entry, request: DraftRequest, config: LoadConfig, machine: Machine
) -> Iterator[LoadPlan]:
    """Yield each quant with lookup alone, which wins a tie, and with its head or draft."""
    assert entry.shape is not None
    has_separate_ram = machine.gpus and machine.ram and not machine.unified
    may_offload = has_separate_ram and "cpu_experts" not in config.given
    sizes = entry.sizes
    for quant in sizes:
        target = ModelInfo.listed(entry.name, quant, entry.shape, sizes)
        drafters = resolve_drafters(target, request, DraftAccess.CATALOG, Reporter())
        drafted = LoadPlan.of(target, drafters, config, machine)
        lean = drafted.with_lookup_alone()
        if planner.fits(lean):
            yield lean
            if drafted.drafters.specs and planner.fits(drafted):
                yield drafted
        elif may_offload:
            plans = [lean, *[drafted] * has_only_mtp(drafted.drafters)]
            yield from filter(
                None, (first_fitting(planner, experts_on_cpu(each)) for each in plans)
            )


def _month(entry: Entry) -> int | None:
    return int(entry.released[:4]) * 12 + int(entry.released[5:7]) if entry.released else None


def explain_ranking(ranking: Sequence[Ranked]) -> str:
    """Say why the first is first."""
    best, ablest = ranking[0], max(ranking, key=lambda ranked: ranked.capability)
    if ablest is best:
        model = "Of the models that fit, it ranks highest by size and age."
    else:
        speed = ablest.estimate.plain.range
        drawback = f"at {speed} tokens/s without drafts"
        if speed.middle >= READING_SPEED:
            drawback = f"as {ablest.estimate.plan.target.quant} and {drawback}"
        model = f"{ablest.entry.name} is larger or newer and fits too, but {drawback}."
    quant, context = best.estimate.plan.target.quant, best.estimate.max_context
    return f"{model} {quant} leaves room for {context:,} tokens. {_explain_drafter(best)}"


def _explain_drafter(ranked: Ranked) -> str:
    drafters = ranked.estimate.plan.drafters
    if drafters.specs:
        spec, size = drafters.specs[0], format_memory(ranked.estimate.footprint.draft)
        drafter = f"Its {spec.title} head" if isinstance(spec, HeadSpec) else "The draft"
        return f"{drafter} adds {size}, and should pay."
    if not drafters.lookup:
        return "Drafting is off."
    if ranked.entry.drafts or ranked.entry.heads:
        return "Lookup drafts alone: another drafter would not be worth its memory."
    return "Lookup drafts for it, and needs no download."
