"""Giving the memory that a plan leaves spare to its context."""

from bisect import bisect_left
from contextlib import suppress

from localspec.config import LoadConfig
from localspec.errors import CacheSizeError
from localspec.plan.load_plan import LoadPlan
from localspec.plan.placer import Placed
from localspec.plan.planner import Planner

_STEP = 2048


def with_longest_context(planner: Planner, plan: LoadPlan, asked: LoadConfig) -> LoadPlan:
    """It takes neither the headroom, nor another device, nor the projector's last place."""
    longest = min(asked.ctx, plan.target.shape.context)
    if "ctx" in asked.given or plan.config.ctx >= longest:
        return plan
    shortest = planner.place(plan)

    def is_affordable(ctx: int) -> bool:
        with suppress(CacheSizeError):
            longer = planner.place(plan.with_config(ctx=ctx))
            return longer.has_headroom and _loses_nothing(shortest, longer, asked)
        return False

    lengths = [longest, *range((longest - 1) // _STEP * _STEP, plan.config.ctx, -_STEP)]
    at = 0 if is_affordable(longest) else bisect_left(lengths, True, 1, key=is_affordable)
    return plan.with_config(ctx=lengths[at]) if at < len(lengths) else plan


def _loses_nothing(shorter: Placed, longer: Placed, asked: LoadConfig) -> bool:
    """A projector may move to the CPU, unless images were asked for."""
    stays = longer.plan.config.images == shorter.plan.config.images
    return (
        len(longer.plan.holders) <= len(shorter.plan.holders)
        and longer.workers_in_use <= shorter.workers_in_use
        and (stays or (longer.plan.reads_images and not asked.needs_images))
        and longer.plan.config.snapshots == shorter.plan.config.snapshots
    )
