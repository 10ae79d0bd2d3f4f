"""Predicting the memory and the speed of a plan."""

import functools
from bisect import bisect_left
from dataclasses import dataclass, replace

from localspec.config import MAX_SLOTS
from localspec.drafters.head_spec import HeadSpec
from localspec.drafters.spec import DrafterSpec
from localspec.models.info import ModelInfo
from localspec.plan.hardware.machine import wired_limit_command
from localspec.plan.load_plan import LoadPlan
from localspec.plan.memory.buffers import LONGEST_CONTEXT, estimate_buffers
from localspec.plan.memory.footprint import (
    Footprint,
    place,
    state_bytes,
    weights_on_cpu,
    with_kept_prompt,
    with_taps,
)
from localspec.plan.memory.sizer import BufferSizer
from localspec.plan.speed.drafted import expected_gain
from localspec.plan.speed.measured import MeasuredSpeeds, Speed
from localspec.plan.speed.plain import Range, gpu_family, plain_speed
from localspec.plan.speed.published import CurveKind, Family
from localspec.runtime.layout import CELL_STEP


@dataclass(frozen=True)
class PlanEstimate:
    plan: LoadPlan
    footprint: Footprint
    snapshots: int
    fits: bool
    max_context: int
    """This is the longest that fits with the other settings as they are, or 0."""
    plain: Speed
    speculative: Speed | None
    dry_run: bool
    """llama.cpp itself gave the target's buffers, rather than the formulas."""
    wired_limit_command: str | None
    """On a Mac, this may make a plan fit that does not."""


class Planner:
    """Without a sizer it uses formulas alone."""

    def __init__(self, sizer: BufferSizer | None = None) -> None:
        self._sizer = sizer
        self._measured = functools.cache(MeasuredSpeeds)  # by machine

    def estimate(self, plan: LoadPlan) -> PlanEstimate:
        (snapshots, footprint), gguf = self._with_most_snapshots(plan), plan.target.gguf
        fits, raised = footprint.fits(plan.machine), plan.machine.with_highest_wired_limit()
        cells = plan.layout(plan.target).cells
        would_fit = not fits and raised is not None and footprint.fits(raised)
        return PlanEstimate(
            plan,
            footprint,
            snapshots,
            fits,
            self._max_context(plan),
            *self.speeds(plan),
            dry_run=bool(gguf and self._sizer and self._sizer.can_dry_run(gguf, cells)),
            wired_limit_command=wired_limit_command(footprint.total) if would_fit else None,
        )

    def fits(self, plan: LoadPlan) -> bool:
        return self.footprint(plan).fits(plan.machine)

    def footprint(self, plan: LoadPlan) -> Footprint:
        return self._with_most_snapshots(plan)[1]

    def snapshots(self, plan: LoadPlan) -> int:
        """Return the most snapshots that fit, or else the fewest that will do."""
        return self._with_most_snapshots(plan)[0] if plan.target.shape.recurrent else 0

    def try_loading(self, plan: LoadPlan) -> None:
        """Make a dry run, where a file that aborts llama.cpp costs only a child process."""
        self.footprint(plan.with_config(ctx=min(plan.config.ctx, LONGEST_CONTEXT // MAX_SLOTS)))

    def speeds(self, plan: LoadPlan) -> tuple[Speed, Speed | None]:
        """Return the speed of plain decoding, and the speed with the drafters."""
        target, placement, machine = plan.target, plan.config.placement, plan.machine

        def estimated(model: ModelInfo) -> Range:
            return plain_speed(model, plan.placement(model), machine)

        own, stored = estimated(target), self._measured(machine)
        plain = stored.plain(target.reference, placement, own)
        if not plan.drafters.is_on:
            return plain, None
        if measured := stored.drafted(target.reference, placement, plan.drafters.names):
            return plain, measured
        costs = [
            spec.cost(target, lambda model: own.middle / estimated(model).middle)
            for spec in plan.drafters.specs
        ]
        cpu: Family = "stock cpu" if machine.stock_kernels else "cpu"
        gain = expected_gain(
            gpu_family(machine.gpus[0]) if plan.is_all_on_gpu else cpu,
            _curve_kind(target),
            lookup=plan.drafters.lookup,
            draft_cost=min(costs, key=sum, default=None),
            snapshots=self.snapshots(plan) if target.shape.recurrent else None,
            is_foreign=all(spec.is_foreign for spec in plan.drafters.specs),
        )
        return plain, Speed(plain.range.times(gain), measured=False)

    def _max_context(self, plan: LoadPlan) -> int:
        longest = min(plan.target.shape.context, max(plan.config.ctx, LONGEST_CONTEXT))
        contexts = range(CELL_STEP, longest, CELL_STEP)

        def is_too_long(context: int) -> bool:
            return not self.fits(plan.with_config(ctx=context))

        if not is_too_long(longest):
            return longest
        fitting = bisect_left(contexts, True, key=is_too_long)
        return contexts[fitting - 1] if fitting else 0

    def _with_most_snapshots(self, plan: LoadPlan) -> tuple[int, Footprint]:
        for snapshots in plan.snapshot_options:
            settled = plan.with_config(snapshots=snapshots) if snapshots else plan
            footprint = self._of_model(plan.target, settled)
            for spec in plan.drafters.specs:
                footprint = footprint.with_draft(self._of_drafter(spec, plan))
            if (footprint := footprint.with_backend(plan.machine)).fits(plan.machine):
                break
        return snapshots, footprint

    def _of_model(self, model: ModelInfo, plan: LoadPlan) -> Footprint:
        machine, layout, placement = plan.machine, plan.layout(model), plan.placement(model)
        streamed = max(weights_on_cpu(model.weights, placement)) if machine.gpus else 0
        if model.gguf and self._sizer:
            buffers = self._sizer.buffers(model.gguf, layout, machine, streamed)
        else:
            gpus = len(machine.gpus)
            buffers = estimate_buffers(model.shape, layout, gpus=gpus, streamed=streamed)
        footprint = place(model.shape, model.weights, layout, buffers, placement, machine)
        if buffers.recurrent_state and plan.drafters.is_on:  # A checkpoint lies beside the state.
            footprint = replace(footprint, draft=state_bytes(buffers, layout) * layout.slots)
        return with_kept_prompt(footprint, model.shape, layout, buffers, machine)

    def _of_drafter(self, spec: DrafterSpec, plan: LoadPlan) -> Footprint:
        machine, target, info = plan.machine, plan.target, spec.info
        if not isinstance(spec, HeadSpec):
            return self._of_model(info, plan)
        joined_to = plan.layout(target)
        layout = spec.wiring.layout(joined_to)
        buffers = estimate_buffers(info.shape, layout, gpus=len(machine.gpus))
        if self._sizer and target.gguf:
            buffers = self._sizer.head_buffers(target.gguf, spec, joined_to, machine, buffers)
        footprint = place(info.shape, info.weights, layout, buffers, plan.placement(info), machine)
        if not machine.gpus:  # Its buffer is made again as it is joined up, and the heap keeps one.
            footprint = replace(footprint, overhead=footprint.overhead + buffers.compute)
        return with_taps(footprint, target.shape, joined_to, spec.wiring, machine)


def _curve_kind(target: ModelInfo) -> CurveKind:
    if target.shape.experts:
        return "experts"
    return "float" if target.quant in ("F16", "BF16", "F32") else "dense"
