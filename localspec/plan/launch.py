"""From MODEL and flags to files and settings that fit this machine."""

from dataclasses import dataclass, replace

from localspec.errors import LocalspecError, SourceUnavailableError
from localspec.models.local import LocalModel
from localspec.models.resolve import obtain, open_if_here
from localspec.plan.candidate import find_candidate, quant_is_open
from localspec.plan.drafting import Drafting, plan_drafting
from localspec.plan.hardware.choose import choose_machine
from localspec.plan.hardware.machine import Machine
from localspec.plan.memory.sizer import Sizer
from localspec.plan.planner import Plan, Planner
from localspec.plan.remedies import describe_change, pinned_by, remedies, without_broken_draft
from localspec.plan.settings import Settings, Wish
from localspec.plan.setup import Setup, preview_setup, setup_of, warn_of_short_training
from localspec.plan.verdicts import WIRED_LIMIT_HELPS, shortfall, speed_cost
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
        planner = Planner(machine, sizer)
        settler = _Settler(planner, wish, reporter)
        if (target := open_if_here(model)) is None:
            if wish.check_fit:
                model, wish = _before_download(model, wish, settler, reporter)
            target = obtain(model, reporter)
        warn_of_short_training(target.name, target.shape, wish, reporter)
        drafting = plan_drafting(target, wish.drafts, reporter, length=wish.draft_tokens)
        drafting = _loadable(planner, target, drafting, wish, reporter)
        asked = setup_of(target, drafting, wish)
        setup = settler.settle(asked, may_requant=False) if wish.check_fit else asked
        snapshots = planner.snapshots(setup) if target.shape.recurrent else 0
        if wish.roomy_context and wish.check_fit and wish.context is None:
            setup = _with_more_context(replace(setup, snapshots=snapshots), wish, planner)
    if asked.drafts and not setup.drafts:
        drafting = replace(drafting, models=())
    settings = Settings(
        setup.context,
        setup.kv_type,
        setup.placement,
        machine,
        wish.check_fit,
        snapshots,
        wish.slots,
    )
    return Launch(target, drafting, settings)


def _loadable(
    planner: Planner, target: LocalModel, drafting: Drafting, wish: Wish, reporter: Reporter
) -> Drafting:
    """Without the drafts that llama.cpp refuses. If it refuses the target, that is an error."""
    setup, models = setup_of(target, drafting, wish), []
    planner.try_loading(replace(setup, drafts=()))
    for draft, candidate in zip(drafting.models, setup.drafts, strict=False):
        try:
            planner.try_loading(replace(setup, drafts=(candidate,)))
            models.append(draft)
        except LocalspecError as error:
            reporter.notice(f"Going on without the draft {draft.model.name}. {error}")
    return replace(drafting, models=tuple(models))


def _with_more_context(setup: Setup, wish: Wish, planner: Planner) -> Setup:
    """Halving from what is wished for leaves memory for the rest of the machine."""
    context = min(wish.roomy_context or 0, setup.target.shape.context)
    while context > setup.context:
        if planner.fits(roomier := replace(setup, context=context)):
            return roomier
        context //= 2
    return setup


def _before_download(
    model: str, wish: Wish, settler: "_Settler", reporter: Reporter
) -> tuple[str, Wish]:
    """The quant and the drafters to fetch."""
    try:
        asked = preview_setup(find_candidate(model, reporter), wish, Reporter())
    except SourceUnavailableError:  # Fetching the model explains that, or gets round it.
        return model, wish
    asked = without_broken_draft(settler.planner, asked, reporter)
    planned = settler.settle(asked, may_requant=quant_is_open(model, asked.target))
    chosen = model if planned.target is asked.target else planned.target.reference
    return chosen, replace(wish, drafts=planned.choices)


class _Settler:
    """Makes the mildest change that the user's flags allow, and announces it once."""

    def __init__(self, planner: Planner, wish: Wish, reporter: Reporter) -> None:
        self.planner, self._wish, self._reporter = planner, wish, reporter
        self._announced: object = None

    def settle(self, asked: Setup, *, may_requant: bool) -> Setup:
        planner = self.planner
        if planner.fits(asked):
            return asked
        plan, pinned = planner.plan(asked), pinned_by(self._wish, may_requant=may_requant)
        problem = shortfall(plan, planner.machine)
        if (remedy := next(remedies(planner, asked, pinned), None)) is None:
            raise LocalspecError(problem, f"--no-fit tries anyway. {self._way_out(plan)}")
        if remedy.identity != self._announced:
            self._announced = remedy.identity
            cost = speed_cost(plan.plain, planner.speeds(remedy)[0])
            self._reporter.notice(f"{problem} Using {describe_change(asked, remedy)}{cost}.")
            if plan.wired_limit_command:
                self._reporter.notice(WIRED_LIMIT_HELPS, command=plan.wired_limit_command)
        return remedy

    def _way_out(self, plan: Plan) -> str:
        if plan.wired_limit_command:
            return f"{WIRED_LIMIT_HELPS} {plan.wired_limit_command}"
        if other := next(remedies(self.planner, plan.setup), None):
            return f"It fits with {describe_change(plan.setup, other)}: {other.command}"
        return "`localspec fit` lists the models that fit."
