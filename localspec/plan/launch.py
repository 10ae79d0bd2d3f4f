"""From MODEL and flags to files and settings that fit this machine."""

from contextlib import suppress
from dataclasses import dataclass, replace

from localspec.errors import LocalspecError, SourceUnavailableError
from localspec.models.local import LocalModel
from localspec.models.resolve import obtain, open_if_here
from localspec.plan.candidate import Candidate, find_candidate, quant_is_open
from localspec.plan.drafting import Drafting, head_error, plan_drafting
from localspec.plan.hardware.choose import choose_machine
from localspec.plan.hardware.machine import Machine
from localspec.plan.memory.sizer import Sizer
from localspec.plan.planner import Planner
from localspec.plan.remedies import describe_change, pinned_by, remedies
from localspec.plan.settings import Settings, Wish
from localspec.plan.setup import Setup, preview_setup
from localspec.plan.verdicts import shortfall, speed_cost
from localspec.reporting import Reporter


@dataclass(frozen=True)
class Launch:
    target: LocalModel
    drafting: Drafting
    settings: Settings


def prepare(model: str, wish: Wish, reporter: Reporter, machine: Machine | None = None) -> Launch:
    """Plans before a download, so as not to waste it, and again on the real files."""
    machine = machine or choose_machine(wish, reporter)
    with Sizer() as sizer:
        settler = _Settler(Planner(machine, sizer), wish, reporter)
        if (target := open_if_here(model)) is None:
            with suppress(SourceUnavailableError):  # Fetching it explains that, or gets round it.
                asked = preview_setup(find_candidate(model, reporter), wish, Reporter())
                if asked.head_kind:
                    raise head_error(asked.head_kind)
                may_requant = quant_is_open(model, asked.target)
                planned = settler.settle(asked, "download it anyway", may_requant=may_requant)
                if planned.target is not asked.target:
                    model = planned.target.reference
                wish = replace(wish, drafts=planned.choices)
            target = obtain(model, reporter)
        if (wish.context or 0) > target.shape.context:
            reporter.notice(
                f"{target.name} was trained for {target.shape.context:,} tokens, so that is the "
                f"context, not {wish.context:,}."
            )
        drafting = plan_drafting(target, wish.drafts, reporter, length=wish.draft_tokens)
        asked = _setup_of(target, drafting, wish)
        setup = settler.settle(asked, "load it anyway", may_requant=False)
    if asked.drafts and not setup.drafts:
        drafting = replace(drafting, models=())
    placement = setup.placement if machine.gpus else replace(setup.placement, cpu_experts=0)
    return Launch(target, drafting, Settings(setup.context, setup.kv_type, placement, machine))


def check_room(
    target: LocalModel, drafting: Drafting, settings: Settings, reporter: Reporter
) -> None:
    """For other drafters beside a target that is loaded, and leaves no room for a dry run."""
    wish = Wish(drafting.choices, drafting.length, settings.context, settings.kv_type)
    setup = replace(_setup_of(target, drafting, wish), placement=settings.placement)
    planner = Planner(settings.machine)
    if setup.drafts and not planner.fits(setup):
        reporter.notice(shortfall(planner.plan(setup), settings.machine))
        reporter.confirm("load the draft anyway", default=False)


def _setup_of(target: LocalModel, drafting: Drafting, wish: Wish) -> Setup:
    drafts = [Candidate.read(each.model) for each in drafting.models]
    return Setup.wished(Candidate.read(target), drafts, wish)


class _Settler:
    """Makes the mildest change that the user's flags allow, and says each thing once."""

    def __init__(self, planner: Planner, wish: Wish, reporter: Reporter) -> None:
        self._planner, self._wish, self._reporter = planner, wish, reporter
        self._announced: str | None = None
        self._overruled = False

    def settle(self, asked: Setup, otherwise: str, *, may_requant: bool) -> Setup:
        planner, reporter = self._planner, self._reporter
        if planner.fits(asked):
            return asked
        plan, pinned = planner.plan(asked), pinned_by(self._wish, may_requant=may_requant)
        problem = shortfall(plan, planner.machine)
        if command := plan.wired_limit_command:
            reporter.notice("To fit as it is, the GPU needs more of the memory:", command=command)
        if remedy := next(remedies(planner, asked, pinned), None):
            if remedy.command != self._announced:
                cost = speed_cost(planner.speeds(asked)[0], planner.speeds(remedy)[0])
                reporter.notice(f"{problem} Using {describe_change(asked, remedy)}{cost}.")
            self._announced = remedy.command
            return remedy
        if not self._overruled:
            other = next(remedies(planner, asked), None)
            fix = "`localspec fit` shows what does."
            if other and other.command:
                fix = f"It fits with {describe_change(asked, other)}: {other.command}"
            if not (reporter.can_ask or reporter.assume_yes):
                raise LocalspecError(problem, f"--yes would {otherwise}. {fix}")
            reporter.notice(f"{problem} {fix}")
            reporter.confirm(otherwise, default=False)
            self._overruled = True
        return asked
