"""What a plan that fits does with the memory that it leaves spare."""

from bisect import bisect_left
from contextlib import suppress

from localspec.config import LoadConfig
from localspec.errors import CacheSizeError
from localspec.plan.context_length import longest_context
from localspec.plan.load_plan import LoadPlan
from localspec.plan.placer import Placed
from localspec.plan.planner import Planner
from localspec.reporting import GIB, MIB

_STEP = 2048
MAX_CHECKPOINTS = 3  # at the end of the prompt, of the user's last message, and of the system's
_CHECKPOINT_SHARE = 0.25  # of the free RAM, for those beyond the first
_SMALLEST_EXPERT_CACHE = GIB


def with_longest_context(planner: Planner, plan: LoadPlan, asked: LoadConfig) -> LoadPlan:
    """A longer context takes no headroom, no further device, nor the projector's last place."""
    longest = longest_context(asked, plan.target.shape.context)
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


def with_more_checkpoints(planner: Planner, plan: LoadPlan) -> LoadPlan:
    """Further checkpoints take only memory that nothing else needs."""
    if plan.target.shape.can_branch:  # The target's cache can be cut anywhere.
        return plan
    least = planner.footprint(plan)
    for count in range(MAX_CHECKPOINTS, 1, -1):
        footprint = planner.footprint(more := plan.with_config(checkpoints=count))
        in_ram = footprint.overhead - least.overhead
        if footprint.fits(plan.machine) and in_ram <= _CHECKPOINT_SHARE * (plan.machine.ram or 0):
            return more
    return plan


def with_expert_cache(planner: Planner, plan: LoadPlan) -> LoadPlan | None:
    """Keep all experts in RAM, and cache some in the room that `plan` gave them on the GPU."""
    config, machine = plan.config, plan.machine
    is_open = not {"cpu_experts", "expert_cache"} & config.given
    has_own_memory = machine.gpus and not (machine.unified or machine.has_workers)
    if not (is_open and config.cpu_experts and has_own_memory):
        return None
    bare = plan.with_config(cpu_experts=plan.target.shape.layers)
    freed = planner.footprint(plan).total - planner.footprint(bare).total
    cached = bare.with_config(expert_cache=max(0, freed) // MIB)
    return cached if freed >= _SMALLEST_EXPERT_CACHE and planner.fits(cached) else None


def _loses_nothing(shorter: Placed, longer: Placed, asked: LoadConfig) -> bool:
    """A projector may move to the CPU, unless images were asked for."""
    stays = longer.plan.config.images == shorter.plan.config.images
    return (
        len(longer.plan.holders) <= len(shorter.plan.holders)
        and longer.workers_in_use <= shorter.workers_in_use
        and (stays or (longer.plan.reads_images and not asked.needs_images))
        and longer.plan.config.snapshots == shorter.plan.config.snapshots
    )
