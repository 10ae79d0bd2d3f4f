"""The memory for --learn: what a plan sets aside, and how much work fits into what is spare."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Self

from localspec.drafters.head_spec import catalog_heads
from localspec.drafters.kinds.eagle import EagleSpec
from localspec.drafters.kinds.mtp import MtpSpec
from localspec.drafters.request import DraftPlan
from localspec.drafters.resolve import DraftAccess, find_drafter
from localspec.errors import LocalspecError
from localspec.plan.load_plan import LoadPlan
from localspec.plan.memory.footprint import Footprint
from localspec.plan.planner import Planner
from localspec.reporting import GIB, Reporter

_SHARE_OF_SPARE, _MOST_SET_ASIDE = 0.5, 4 * GIB
_TEACHER_SLOTS = (16, 12, 8, 6, 4, 2, 1)


class SpareMemory(NamedTuple):
    """Without a GPU that has memory of its own, both figures describe the same bytes."""

    device: int
    """The fullest device of the plan has so much left."""
    ram: int

    @classmethod
    def of(cls, plan: LoadPlan, taken: Footprint) -> Self:
        machine = plan.machine
        device = max(0, -taken.excess(machine))
        if not _has_own_memory(plan):
            return cls(device, device)
        return cls(device, max(0, (machine.ram or 0) - taken.host))


def leaving_room_to_learn(plan: LoadPlan, planner: Planner) -> LoadPlan:
    """Describe a smaller machine, so that a longer context does not take all that is spare."""
    if not plan.config.learn or has_mtp_head(plan):
        return plan
    machine, spare = plan.machine, SpareMemory.of(plan, planner.footprint(plan))
    on_device, in_ram = (min(int(_SHARE_OF_SPARE * it), _MOST_SET_ASIDE) for it in spare)
    gpus = tuple(replace(gpu, free=max(0, gpu.free - on_device)) for gpu in machine.gpus)
    ram = machine.ram and machine.ram - in_ram
    return replace(plan, machine=replace(machine, gpus=gpus, ram=ram))


def teacher_plan(
    loaded: LoadPlan, context: int, row_bytes: int, spare: SpareMemory
) -> LoadPlan | None:
    """Plan a second context on the loaded weights, with as many slots as fit.

    Each of its cells also takes `row_bytes` of RAM.
    """
    bare = replace(loaded, drafters=DraftPlan(), projector=None, has_separate_slots=True)
    for slots in _TEACHER_SLOTS:
        plan = bare.with_config(ctx=context, parallel=slots, checkpoints=1, snapshots=0)
        sizes = Planner().footprint(plan)
        on_device = sizes.kv_cache + sizes.recurrent_state + sizes.compute
        in_ram = slots * context * row_bytes
        if not (_has_own_memory(plan) and plan.is_all_on_gpu):
            in_ram += on_device
        if on_device <= spare.device and in_ram <= spare.ram:
            return plan
    return None


def has_mtp_head(plan: LoadPlan) -> bool:
    """The model's makers trained that on far more than one user's replies, so it stays."""
    return any(isinstance(spec, MtpSpec) for spec in plan.drafters.specs)


def head_to_start_from(plan: LoadPlan, access: DraftAccess, reporter: Reporter) -> EagleSpec | None:
    """Return the EAGLE head that the plan drafts with, or else one that was published."""

    def candidates() -> Iterator[object]:
        yield from plan.drafters.specs
        for head in catalog_heads(plan.target):
            with suppress(LocalspecError):  # A new head is then begun.
                if head.kind == EagleSpec.kind:
                    yield find_drafter(plan.target, head.reference, access, reporter)

    return next((spec for spec in candidates() if isinstance(spec, EagleSpec)), None)


def _has_own_memory(plan: LoadPlan) -> bool:
    return bool(plan.machine.gpus) and not plan.machine.unified
