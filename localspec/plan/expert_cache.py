"""Another place for experts that do not all fit: all in RAM, and the latest used on the GPU."""

from localspec.plan.load_plan import LoadPlan
from localspec.plan.planner import Planner
from localspec.reporting import GIB, MIB

_SMALLEST_CACHE = GIB


def with_expert_cache(planner: Planner, plan: LoadPlan) -> LoadPlan | None:
    """The cache takes the room of the experts that `plan` leaves on the GPU, and no more."""
    config, machine = plan.config, plan.machine
    is_open = not {"cpu_experts", "expert_cache"} & config.given
    if (
        not (is_open and config.cpu_experts and machine.gpus)
        or machine.unified
        or machine.has_workers
    ):
        return None
    bare = plan.with_config(cpu_experts=plan.target.shape.layers)
    freed = planner.footprint(plan).total - planner.footprint(bare).total
    cached = bare.with_config(expert_cache=max(0, freed) // MIB)
    return cached if freed >= _SMALLEST_CACHE and planner.fits(cached) else None
