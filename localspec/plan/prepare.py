"""From MODEL and the flags to files on disk and settings that fit this machine.

`_settled` lists the stages of a plan, in their order.
"""

from contextlib import suppress
from dataclasses import replace

from localspec.config import LoadConfig
from localspec.drafters.request import DraftPlan, DraftRequest
from localspec.drafters.resolve import DraftAccess, resolve_drafters
from localspec.errors import LocalspecError, SourceUnavailableError
from localspec.models.gguf.local import LocalModel
from localspec.models.info import ModelInfo, find_model_info, quant_is_open
from localspec.models.names import NamedModel, resolve
from localspec.models.projector import no_projector, require_projector
from localspec.models.resolve import obtain
from localspec.plan.fallbacks import fallbacks, pinned_settings, without_refused
from localspec.plan.hardware.choose import this_machine
from localspec.plan.hardware.machine import Machine
from localspec.plan.headroom import check_headroom
from localspec.plan.learning import has_mtp_head, head_to_start_from, leaving_room_to_learn
from localspec.plan.load_plan import LoadPlan
from localspec.plan.memory.footprint import Footprint
from localspec.plan.memory.sizer import BufferSizer
from localspec.plan.messages import (
    WIRED_LIMIT_HELPS,
    describe_change,
    describe_devices,
    shortfall,
    speed_cost,
    warn_of_ignored_changes,
    warn_of_short_training,
)
from localspec.plan.own_drafts import with_draft_on_disk
from localspec.plan.planner import PlanEstimate, Planner
from localspec.plan.spare import with_expert_cache, with_longest_context, with_more_checkpoints
from localspec.reporting import Reporter


def prepare(
    model: str | NamedModel,
    request: DraftRequest,
    config: LoadConfig,
    reporter: Reporter,
    machine: Machine | None = None,
) -> LoadPlan:
    """Plan before a download, so as not to waste it, and again on the real files."""
    config = config.with_preset((model := resolve(model)).preset)
    machine = machine or this_machine(config, reporter)
    with BufferSizer() as sizer:
        fitter = _Fitter(Planner(sizer), reporter)
        if model.path is None:
            # If the Hub gives no header, the download explains that, or gets round it.
            with suppress(SourceUnavailableError):
                if config.fit:
                    target = find_model_info(model, reporter, prefer_header=bool(config.lora))
                    drafters = resolve_drafters(target, request, DraftAccess.HEADERS, Reporter())
                    asked = LoadPlan.of(target, drafters, config, machine)
                    is_listed = target.entry and target.entry.shape
                    if config.needs_images and is_listed and not asked.projector:
                        raise no_projector(target.name)
                    model, request = fitter.what_to_fetch(model, asked)
        wants_own = config.may_read_images and not config.mmproj
        files = obtain(model, reporter, with_projector=wants_own)
        if config.needs_images and not config.mmproj:
            files = require_projector(files, reporter)
        return _settled(fitter, files, request, config, machine, DraftAccess.DOWNLOAD)


def prepare_beside(
    files: LocalModel,
    request: DraftRequest,
    config: LoadConfig,
    reporter: Reporter,
    machine: Machine,
) -> LoadPlan:
    """Plan from what is on disk alone, while other models may be loaded."""
    config = config.with_preset(files.preset)
    machine = machine.with_config(config)
    with BufferSizer() as sizer:
        fitter = _Fitter(Planner(sizer), reporter)
        plan = _settled(fitter, files, request, config, _in_use(machine), DraftAccess.DISK)
    return replace(plan, machine=machine)


def drafters_for_loaded(
    loaded: LoadPlan, drafters: DraftPlan, request: DraftRequest | None, reporter: Reporter
) -> DraftPlan:
    """Plan drafters for a target that stays as it is. Without a `request`, keep `drafters`."""
    if request or not drafters.names:  # With a draft length of 0, none was ever looked for.
        request, access = request or drafters.request, DraftAccess.DOWNLOAD
        drafters = with_drafters(loaded, request, access, Planner(), reporter).drafters
    check_headroom(loaded, drafters)
    return drafters


def with_drafters(
    plan: LoadPlan,
    request: DraftRequest,
    access: DraftAccess,
    planner: Planner,
    reporter: Reporter,
    *,
    besides: str = "",
) -> LoadPlan:
    """Take the drafters that llama.cpp loads. If `auto` knows of none, it looks on the disk."""
    drafters = resolve_drafters(plan.target, request, access, reporter, besides=[besides])
    plan = without_refused(planner, replace(plan, drafters=drafters), reporter)
    plan = with_draft_on_disk(plan, planner, reporter, besides=besides)
    return _remembering(drafters.request, plan)


def footprint_of(plan: LoadPlan) -> Footprint:
    with BufferSizer() as sizer:
        return Planner(sizer).footprint(replace(plan, machine=_in_use(plan.machine)))


def _in_use(machine: Machine) -> Machine:
    """A GPU that holds a model may have no room for a dry run's process."""
    return replace(machine, detected=machine.detected and not machine.gpus)


def _settled(
    fitter: "_Fitter",
    files: LocalModel,
    request: DraftRequest,
    config: LoadConfig,
    machine: Machine,
    access: DraftAccess,
) -> LoadPlan:
    planner, reporter, target = fitter.planner, fitter.reporter, ModelInfo.read(files)
    warn_of_short_training(target, config, reporter)

    # 1. Choose the parts. This comes first, so that no room is made for one that does not load.
    plan = LoadPlan.of(target, DraftPlan(), config, machine)
    warn_of_ignored_changes(plan, reporter)
    plan = with_drafters(plan, request, access, planner, reporter)
    asked = plan = _with_sound_projector(planner, plan, reporter)
    if config.learn and not has_mtp_head(plan):
        head_to_start_from(plan, access, reporter)  # This fetches it.

    # 2. Give up the least that makes them fit, at a short context.
    plan = fitter.fit(plan, may_requant=False) if config.fit else plan

    # 3. Spend what is spare, first on what gives the most: faster drafts, then a longer context.
    plan = plan.with_config(snapshots=planner.snapshots(plan))
    plan = with_longest_context(planner, leaving_room_to_learn(plan, planner), config)
    plan = replace(with_more_checkpoints(planner, plan), machine=machine)

    # 4. The sizes are final, so each part gets its device.
    if machine.gpus or plan.projector:
        plan = planner.place(plan).plan
    if len(machine.gpus) > 1:
        reporter.notice(describe_devices(plan))
    if config.fit and (cached := with_expert_cache(planner, plan)):
        plan = replace(plan, with_cached_experts=cached.config)
    return _remembering(asked.drafters.request, plan)


def _remembering(request: DraftRequest, plan: LoadPlan) -> LoadPlan:
    """The request stays as it was made, since all of it may load and fit another time."""
    return replace(plan, drafters=replace(plan.drafters, request=request))


def _with_sound_projector(planner: Planner, plan: LoadPlan, reporter: Reporter) -> LoadPlan:
    try:
        planner.try_projector(plan)
    except LocalspecError as error:
        if plan.config.needs_images:
            raise
        reporter.notice(f"Going on without images. {error}")
        return replace(plan, projector=None)
    return plan


class _Fitter:
    """A fitter makes the mildest change that the user's flags allow, and announces it once."""

    def __init__(self, planner: Planner, reporter: Reporter) -> None:
        self.planner, self.reporter = planner, reporter
        self._announced: object = None

    def what_to_fetch(self, model: NamedModel, asked: LoadPlan) -> tuple[NamedModel, DraftRequest]:
        if asked.drafters.request.is_auto:
            asked = without_refused(self.planner, asked, self.reporter)
        plan = self.fit(asked, may_requant=quant_is_open(model))
        chosen = model if plan.target is asked.target else resolve(plan.target.reference)
        return chosen, plan.drafters.request

    def fit(self, asked: LoadPlan, *, may_requant: bool) -> LoadPlan:
        planner = self.planner
        if planner.fits(asked):
            return asked
        estimate, pinned = planner.estimate(asked), pinned_settings(asked, may_requant=may_requant)
        problem = shortfall(estimate)
        if (fallback := next(fallbacks(planner, asked, pinned), None)) is None:
            raise LocalspecError(problem, f"--no-fit tries anyway. {self._way_out(estimate)}")
        if fallback.identity != self._announced:
            self._announced = fallback.identity
            cost = speed_cost(estimate.plain, planner.speeds(fallback)[0])
            self.reporter.notice(f"{problem} Using {describe_change(asked, fallback)}{cost}.")
            if estimate.wired_limit_command:
                self.reporter.notice(WIRED_LIMIT_HELPS, command=estimate.wired_limit_command)
        return fallback

    def _way_out(self, estimate: PlanEstimate) -> str:
        if estimate.wired_limit_command:
            return f"{WIRED_LIMIT_HELPS} {estimate.wired_limit_command}"
        if other := next(fallbacks(self.planner, estimate.plan), None):
            return f"It fits with {describe_change(estimate.plan, other)}: {other.command}"
        return "`localspec fit` lists the models that fit."
