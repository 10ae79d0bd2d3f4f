"""What else fits beside a target whose settings are settled."""

from dataclasses import replace

from localspec.drafters.request import DraftPlan
from localspec.errors import LocalspecError
from localspec.plan.load_plan import LoadPlan
from localspec.plan.memory.sizer import BufferSizer
from localspec.plan.messages import shortfall
from localspec.plan.planner import Planner


def check_headroom(loaded: LoadPlan, drafters: DraftPlan) -> None:
    """Raise an error unless these drafters could take the place of the plan's."""
    plan, planner = replace(loaded, drafters=drafters), Planner()
    planned = {spec.key for spec in loaded.drafters.specs}
    is_planned = loaded.drafters.is_on and all(spec.key in planned for spec in drafters.specs)
    if is_planned or not drafters.is_on:
        return
    if drafters.specs:
        with BufferSizer() as sizer:  # The loaded target leaves a dry run only the CPU.
            on_cpu = replace(plan.with_devices((), ""), machine=plan.machine.only(()))
            Planner(sizer).try_loading(on_cpu)
    takes_memory = drafters.specs or plan.target.shape.recurrent  # Lookup needs a checkpoint.
    if plan.config.fit and takes_memory and not planner.fits(plan):
        fix = "Start the chat with that --draft, and it will make room."
        raise LocalspecError(shortfall(planner.estimate(plan)), fix)


def added_bytes(loaded: LoadPlan, drafters: DraftPlan) -> int:
    """Predict the memory that these drafters take beyond plain decoding."""
    if not drafters.is_on:
        return 0
    plan = replace(loaded, drafters=drafters)
    drafted, plain = map(Planner().footprint, (plan, plan.with_config(snapshots=0)))
    return drafted.draft + drafted.recurrent_state - plain.recurrent_state


def with_most_slots(plan: LoadPlan, slots: int) -> LoadPlan:
    """Halving `slots` until they fit leaves some memory spare."""
    plan = plan.with_config(checkpoints=1)
    while slots > 1 and not Planner().fits(plan.with_config(parallel=slots)):
        slots //= 2
    plan = plan.with_config(parallel=slots)
    return replace(plan, with_cached_experts=None, has_separate_slots=True)
