"""From a setup to its memory and speed on one machine."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from localspec.models.checked import EAGLE3
from localspec.plan.candidate import Candidate
from localspec.plan.hardware.machine import Machine, wired_limit_command
from localspec.plan.memory.buffers import LONGEST_CONTEXT, estimate_buffers
from localspec.plan.memory.extras import state_bytes, with_kept_prompt, with_taps
from localspec.plan.memory.footprint import Footprint, place, weights_on_cpu
from localspec.plan.memory.sizer import Sizer
from localspec.plan.setup import Setup
from localspec.plan.speed.drafted import DraftCost, expected_gain, head_cost
from localspec.plan.speed.measured import MeasuredSpeeds, Speed
from localspec.plan.speed.plain import Range, bytes_read, gpu_family, plain_speed
from localspec.plan.speed.published import CurveKind, Family
from localspec.runtime.layout import CELL_STEP, MAX_SLOTS, Layout, Placement, outputs_for


@dataclass(frozen=True)
class Plan:
    setup: Setup
    footprint: Footprint
    snapshots: int
    fits: bool
    max_context: int
    """With the other settings as they are. 0 if none fits."""
    plain: Speed
    speculative: Speed | None
    dry_run: bool
    """Whether llama.cpp itself gave the target's buffers, rather than the formulas."""
    wired_limit_command: str | None
    """What makes it fit on a Mac, if it does not."""


class Planner:
    """Without a sizer it uses formulas alone."""

    def __init__(self, machine: Machine, sizer: Sizer | None = None) -> None:
        self.machine = machine
        self._sizer = sizer
        self._measured = MeasuredSpeeds(machine)

    def plan(self, setup: Setup) -> Plan:
        (snapshots, footprint), gguf = self._with_most_snapshots(setup), setup.target.gguf
        fits, raised = footprint.fits(self.machine), self.machine.with_highest_wired_limit()
        cells = self._layout(setup.target, setup).cells
        would_fit = not fits and raised is not None and footprint.fits(raised)
        return Plan(
            setup,
            footprint,
            snapshots,
            fits,
            self.max_context(setup),
            *self.speeds(setup),
            dry_run=bool(gguf and self._sizer and self._sizer.can_dry_run(gguf, cells)),
            wired_limit_command=wired_limit_command(footprint.total) if would_fit else None,
        )

    def fits(self, setup: Setup) -> bool:
        return self.footprint(setup).fits(self.machine)

    def footprint(self, setup: Setup) -> Footprint:
        return self._with_most_snapshots(setup)[1]

    def try_loading(self, setup: Setup) -> None:
        """In the sizer's dry run, where a file that aborts llama.cpp costs only a child process."""
        self.footprint(replace(setup, context=min(setup.context, LONGEST_CONTEXT // MAX_SLOTS)))

    def snapshots(self, setup: Setup) -> int:
        """Of the target's recurrent state: the most that fit, or else the fewest that will do."""
        return self._with_most_snapshots(setup)[0]

    def _with_most_snapshots(self, setup: Setup) -> tuple[int, Footprint]:
        for snapshots in setup.snapshot_options:
            if (footprint := self._footprint(setup, snapshots)).fits(self.machine):
                break
        return snapshots, footprint

    def _footprint(self, setup: Setup, snapshots: int) -> Footprint:
        footprint = self._of_model(setup.target, setup, snapshots)
        for draft in setup.drafts:
            added = self._of_head(draft, setup) if draft.head else self._of_model(draft, setup)
            footprint = footprint.with_draft(added)
        return footprint.with_backend(self.machine)

    def max_context(self, setup: Setup) -> int:
        longest = min(setup.target.shape.context, max(setup.context, LONGEST_CONTEXT))
        contexts = range(CELL_STEP, longest, CELL_STEP)

        def is_too_long(context: int) -> bool:
            return not self.fits(replace(setup, context=context))

        if not is_too_long(longest):
            return longest
        fitting = bisect_left(contexts, True, key=is_too_long)
        return contexts[fitting - 1] if fitting else 0

    def speeds(self, setup: Setup) -> tuple[Speed, Speed | None]:
        """(plain, speculative)"""
        target, placement = setup.target, setup.placement
        estimate = self._estimate(target, placement)
        plain = self._measured.plain(target.reference, placement, estimate)
        if not setup.drafters:
            return plain, None
        if measured := self._measured.drafted(target.reference, placement, setup.drafters):
            return plain, measured
        costs = [self._draft_cost(draft, setup, estimate) for draft in setup.drafts]
        all_on_gpu = self.machine.gpus and placement.is_whole(target.shape.layers)
        cpu: Family = "stock cpu" if self.machine.stock_kernels else "cpu"
        gain = expected_gain(
            gpu_family(self.machine.gpus[0]) if all_on_gpu else cpu,
            _curve_kind(target),
            lookup=setup.lookup,
            draft_cost=min(costs, key=sum, default=None),
            snapshots=self.snapshots(setup) if target.shape.recurrent else None,
        )
        return plain, Speed(plain.range.times(gain), measured=False)

    def _estimate(self, model: Candidate, placement: Placement) -> Range:
        return plain_speed(model.shape, model.weights, model.quant, placement, self.machine)

    def _draft_cost(self, draft: Candidate, setup: Setup, target: Range) -> DraftCost:
        if draft.head:
            is_whole = draft.head.kind == EAGLE3 and draft.gguf and draft.gguf.tensor("d2t")
            own = bytes_read(draft.shape, draft.weights) if is_whole else 0
            return head_cost(draft.head, setup.target.shape, setup.target.weights, own)
        return DraftCost(target.middle / self._estimate(draft, setup.placement.for_draft).middle)

    def _layout(self, model: Candidate, setup: Setup, snapshots: int = 0) -> Layout:
        return Layout.choose(
            min(setup.context, model.shape.context),
            setup.kv_type,
            outputs_for(setup.draft_tokens),
            on_gpu=bool(self.machine.gpus),
            branching=model is setup.target and model.shape.can_branch,
            snapshots=snapshots,
            slots=setup.slots,
            together=model is setup.target,
        )

    def _of_model(self, model: Candidate, setup: Setup, snapshots: int = 0) -> Footprint:
        machine, layout = self.machine, self._layout(model, setup, snapshots)
        placement = setup.placement if model is setup.target else setup.placement.for_draft
        streamed = max(weights_on_cpu(model.weights, placement)) if machine.gpus else 0
        if model.gguf and self._sizer:
            buffers = self._sizer.buffers(model.gguf, layout, machine, streamed)
        else:
            gpus = len(machine.gpus)
            buffers = estimate_buffers(model.shape, layout, gpus=gpus, streamed=streamed)
        footprint = place(model.shape, model.weights, layout, buffers, placement, machine)
        if buffers.recurrent_state and setup.drafters:  # A checkpoint lies beside the state.
            footprint = replace(footprint, draft=state_bytes(buffers, layout) * layout.slots)
        return with_kept_prompt(footprint, model.shape, layout, buffers, machine)

    def _of_head(self, head: Candidate, setup: Setup) -> Footprint:
        assert head.head is not None
        machine, target, wiring = self.machine, setup.target, head.head.wiring
        joined_to = self._layout(target, setup)
        layout = wiring.layout(joined_to)
        buffers = estimate_buffers(head.shape, layout, gpus=len(machine.gpus))
        if self._sizer and target.gguf and head.gguf:
            buffers = self._sizer.head_buffers(
                target.gguf, head.gguf, head.head, joined_to, machine, buffers
            )
        placement = setup.placement.for_draft
        footprint = place(head.shape, head.weights, layout, buffers, placement, machine)
        if not machine.gpus:  # Its buffer is made again as it is joined up, and the heap keeps one.
            footprint = replace(footprint, overhead=footprint.overhead + buffers.compute)
        return with_taps(footprint, target.shape, joined_to, wiring, machine)


def _curve_kind(target: Candidate) -> CurveKind:
    if target.shape.experts:
        return "experts"
    return "float" if target.quant in ("F16", "BF16", "F32") else "dense"
