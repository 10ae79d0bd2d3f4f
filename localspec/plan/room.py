"""What else fits beside a target whose settings are settled."""

from dataclasses import replace

from localspec.errors import LocalspecError
from localspec.models.local import LocalModel
from localspec.plan.drafting import Drafting
from localspec.plan.launch import Launch
from localspec.plan.memory.sizer import Sizer
from localspec.plan.planner import Planner
from localspec.plan.settings import Settings, Wish
from localspec.plan.setup import Setup, setup_of
from localspec.plan.verdicts import shortfall


def check_room(target: LocalModel, drafting: Drafting, settings: Settings) -> None:
    """For other drafters beside a target that is loaded, which leaves a dry run only the CPU."""
    setup, planner = _settled(target, drafting, settings), Planner(settings.machine)
    if setup.drafts:
        with Sizer() as sizer:
            Planner(replace(settings.machine, gpus=()), sizer).try_loading(setup)
    takes_memory = setup.drafts or (setup.lookup and target.shape.recurrent)  # for a checkpoint
    if settings.check_fit and takes_memory and not planner.fits(setup):
        raise LocalspecError(
            shortfall(planner.plan(setup), settings.machine),
            "Start the chat with that --draft, and it will make room.",
        )


def added_bytes(target: LocalModel, drafting: Drafting, settings: Settings) -> int:
    """What the planner expects these drafters to take, beyond plain decoding."""
    planner, setup = Planner(settings.machine), _settled(target, drafting, settings)
    if not setup.drafters:
        return 0
    drafted, plain = planner.footprint(setup), planner.footprint(replace(setup, snapshots=0))
    return drafted.draft + drafted.recurrent_state - plain.recurrent_state


def most_slots(launch: Launch, limit: int) -> int:
    """How many texts the target has room for at once. Halving from `limit` leaves some spare."""
    planner = Planner(launch.settings.machine)
    setup, slots = _settled(launch.target, launch.drafting, launch.settings), limit
    while slots > 1 and not planner.fits(replace(setup, slots=slots)):
        slots //= 2
    return slots


def _settled(target: LocalModel, drafting: Drafting, settings: Settings) -> Setup:
    wish = Wish(drafting.choices, drafting.length, settings.context, settings.kv_type)
    setup = setup_of(target, drafting, wish)
    return replace(
        setup, placement=settings.placement, snapshots=settings.snapshots, slots=settings.slots
    )
