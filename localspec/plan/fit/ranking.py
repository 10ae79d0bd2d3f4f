"""The best way to run each model of the catalog, best first. docs/fit.md states the rule."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Literal, NamedTuple

from localspec.config import BASE_CTX, LoadConfig
from localspec.drafters.request import DraftRequest
from localspec.drafters.resolve import DraftAccess, resolve_drafters
from localspec.errors import CacheTypeError
from localspec.models.catalog.entries import Entry, load_catalog
from localspec.models.gguf.shape import Shape
from localspec.models.gguf.weights import active_billions, quant_bits
from localspec.models.info import ModelInfo
from localspec.plan.fallbacks import experts_on_cpu, first_fitting, has_only_mtp
from localspec.plan.hardware.machine import Machine
from localspec.plan.load_plan import LoadPlan
from localspec.plan.planner import PlanEstimate, Planner
from localspec.reporting import GIB, Reporter

READING_SPEED = 15  # tokens per second
_QUALITY_BY_BITS = {1: 0.3, 2: 0.5, 3: 0.72, 4: 0.92, 5: 0.98}
_QUALITY_BY_NAME = {"Q4_0": 0.85, "IQ4_XS": 0.87, "MXFP4": 1.0}  # Models are trained in MXFP4.
_QUALITY_OF_Q8_CACHE = 0.96
_DOUBLING_MONTHS = 12
_SPEED_POWER = 0.25
_ENOUGH_BITS = 5  # More cost speed and context, for a gain that is hard to notice.
_USUAL_RAM = 24 * GIB  # to spare, on a gaming PC

Use = Literal["chat", "code", "agents"]


class _Needs(NamedTuple):
    context: int
    speed_power: float
    coder_factor: float
    tools: bool = False


_NEEDS = {
    "chat": _Needs(32768, _SPEED_POWER, 0.75),
    "code": _Needs(32768, 0.35, 2),
    "agents": _Needs(65536, 0.5, 2, tools=True),
}


@dataclass(frozen=True)
class Goal:
    use: Use = "chat"
    min_bits: int = 4


class Tier(IntEnum):
    """Every plan of one tier ranks above those of the next."""

    SOUND = 0
    NEEDS_RAM = 1
    """The plan's experts go to RAM whose size is not known."""
    NEEDS_MUCH_RAM = 2
    SHORT_CONTEXT = 3


@dataclass(frozen=True)
class Ranked:
    entry: Entry
    estimate: PlanEstimate
    tier: Tier
    capability: float
    lacks_drafter: bool
    """The drafter that `auto` would take has given way to lookup."""


def rank(
    request: DraftRequest, config: LoadConfig, machine: Machine, goal: Goal | None = None
) -> list[Ranked]:
    """The order rests on estimates alone, so that one slow reply cannot change it."""
    goal, planner, entries = goal or Goal(), Planner(), load_catalog().entries.values()
    needs, roomy = _NEEDS[goal.use], replace(machine.with_headroom, detected=False)
    newest = max((_month(entry) or 0 for entry in entries), default=0)
    best: list[tuple[float, Ranked]] = []
    for entry in entries:
        if entry.shape is None or ("ctx" in config.given and entry.shape.context < config.ctx):
            continue
        if needs.tools and not entry.tools:
            continue
        if not (found := _best_plan(planner, entry, request, config, roomy, goal)):
            continue
        tier, plan = found
        age = newest - (_month(entry) or newest)
        capability = _size(entry.shape) / 2 ** (age / _DOUBLING_MONTHS)
        capability *= needs.coder_factor if entry.coder else 1
        pinned = plan.config.with_flags(ctx=plan.config.ctx)  # Its command must ask for as much.
        estimate = planner.estimate(replace(plan, machine=machine, config=pinned))
        lacks_drafter = request.is_auto != plan.drafters.request.is_auto
        ranked = Ranked(entry, estimate, tier, capability, lacks_drafter)
        best.append((capability * _merit(planner, plan, needs.speed_power), ranked))
    return [ranked for _, ranked in sorted(best, key=lambda each: (each[1].tier, -each[0]))]


def best_of_each_family(ranking: Sequence[Ranked]) -> list[Ranked]:
    """A family's models with experts count apart, since they are so much faster."""
    best: dict[tuple[str, bool], Ranked] = {}
    for ranked in ranking:
        has_experts = bool(ranked.estimate.plan.target.shape.experts)
        best.setdefault((ranked.entry.family or ranked.entry.name, has_experts), ranked)
    return list(best.values())


def best_with_wired_limit(
    request: DraftRequest, config: LoadConfig, machine: Machine, goal: Goal | None = None
) -> PlanEstimate | None:
    """Return the plan that would come first if a Mac's GPU could take more, unless it fits now."""
    raised = machine.with_highest_wired_limit()
    if not (ranking := rank(request, config, raised, goal) if raised else []):
        return None
    estimate = Planner().estimate(replace(ranking[0].estimate.plan, machine=machine))
    return None if estimate.fits else estimate


def _best_plan(
    planner: Planner,
    entry: Entry,
    request: DraftRequest,
    config: LoadConfig,
    machine: Machine,
    goal: Goal,
) -> tuple[Tier, LoadPlan] | None:
    assert entry.shape is not None
    needs, sizes, asked = _NEEDS[goal.use], entry.sizes, list[LoadPlan]()
    allowed = {quant: bits for quant in sizes if (bits := quant_bits(quant)) >= goal.min_bits}
    most_bits = max(_ENOUGH_BITS, min(allowed.values(), default=0))
    for quant in (quant for quant, bits in allowed.items() if bits <= most_bits):
        target = ModelInfo.listed(entry.name, quant, entry.shape, sizes)
        drafters = resolve_drafters(target, request, DraftAccess.CATALOG, Reporter())
        asked.append(LoadPlan.of(target, drafters, config, machine))
    wanted = config.ctx if "ctx" in config.given else needs.context
    for context in (wanted,) if "ctx" in config.given else (wanted, BASE_CTX):
        context = min(context, entry.shape.context)
        for plans in _ways(planner, [plan.with_config(ctx=context) for plan in asked]):
            if plan := max(plans, key=partial(_merit, planner), default=None):
                if context < wanted:
                    return Tier.SHORT_CONTEXT, plan
                if machine.ram is None and plan.config.cpu_experts > config.cpu_experts:
                    is_usual = planner.footprint(plan).ram <= _USUAL_RAM
                    return Tier.NEEDS_RAM if is_usual else Tier.NEEDS_MUCH_RAM, plan
                return Tier.SOUND, plan
    return None


def _ways(planner: Planner, plans: Sequence[LoadPlan]) -> Iterator[list[LoadPlan]]:
    """Yield the plans that fit: as `fit MODEL` makes them, with lookup alone, and offloaded."""
    plans = [
        *plans,
        *(p.with_config(kv_type="q8_0") for p in plans if "kv_type" not in p.config.given),
    ]
    lean = [plan.with_lookup_alone() for plan in plans]
    yield _fitting(planner, plans)
    yield _fitting(planner, lean)
    with_heads = [plan for plan in plans if has_only_mtp(plan.drafters)]
    for bases in (with_heads, lean):
        options = (experts_on_cpu(plan) for plan in bases if _may_offload(plan))
        yield [plan for each in options if (plan := first_fitting(planner, each))]


def _may_offload(plan: LoadPlan) -> bool:
    has_own_memory = bool(plan.machine.gpus) and not plan.machine.unified
    return has_own_memory and "cpu_experts" not in plan.config.given


def _fitting(planner: Planner, plans: Sequence[LoadPlan]) -> list[LoadPlan]:
    fitting = list[LoadPlan]()
    for plan in plans:
        with suppress(CacheTypeError):
            if planner.fits(plan):
                fitting.append(plan)
    return fitting


def _merit(planner: Planner, plan: LoadPlan, speed_power: float = _SPEED_POWER) -> float:
    plain, speculative = planner.speeds(plan)
    speed, quant = (speculative or plain).range.middle, plan.target.quant
    by_bits = _QUALITY_BY_BITS.get(quant_bits(quant), 1.0)
    quality = _QUALITY_BY_NAME.get(quant.removeprefix("UD-"), by_bits)
    quality *= 1 if plan.config.kv_type == "f16" else _QUALITY_OF_Q8_CACHE
    # Hard text gains nothing from drafting, and must still be readable.
    readable = min(1.0, plain.range.middle / READING_SPEED) ** 2
    return quality * math.pow(speed, speed_power) * readable


def _size(shape: Shape) -> float:
    """A small Gemma's extra embeddings are only looked up, and count for nothing."""
    tables = shape.vocabulary * shape.per_layer_width * shape.layers / 1e9
    total, active = (max(it / 100, it - tables) for it in (shape.billions, active_billions(shape)))
    return math.sqrt(total * active)


def _month(entry: Entry) -> int | None:
    return int(entry.released[:4]) * 12 + int(entry.released[5:7]) if entry.released else None
