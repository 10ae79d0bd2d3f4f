"""What this machine has measured about the loaded models, read from and saved to the store."""

import platform
import time
from collections.abc import Mapping, Sequence
from functools import partial

from localspec.engine.calibration import measure_costs, refresh_pace
from localspec.engine.costs import StepCosts
from localspec.engine.decoder import Decoder
from localspec.engine.drafters.base import CostlyDrafter
from localspec.engine.events import Statistics
from localspec.engine.gate import TrackRecord
from localspec.engine.reproducible import CostTable
from localspec.models.local import LocalModel
from localspec.plan.settings import Settings
from localspec.plan.speed.measured import MeasuredSpeeds
from localspec.reporting import Reporter
from localspec.runtime import devices, kernels, native
from localspec.store import calibration

_TELLING_TOKENS = 16


class Experience:
    def __init__(self, target: LocalModel, settings: Settings, *, start_afresh: bool) -> None:
        self._target = target
        self._start_afresh = start_afresh
        placement = settings.placement
        self._machine = (
            f"{platform.node()} {platform.machine()} {devices.gpu_names()}, "
            f"llama {native.VERSION}, {settings.threads} threads, "
            f"{placement.gpu_layers} GPU layers, {settings.kv_type}"
        )
        if placement.cpu_experts:
            self._machine += f", {placement.cpu_experts} layers of experts on the CPU"
        if settings.snapshots:
            self._machine += f", {settings.snapshots} snapshots"
        if settings.slots > 1:
            self._machine += f", {settings.slots} slots"
        all_on_gpu = bool(settings.machine.gpus) and placement.is_whole(target.shape.layers)
        if (used := kernels.in_use()).are_ours and not all_on_gpu:  # ggml's go by its version.
            self._machine += f", {used.name} kernels {used.fingerprint}"
        self._costs: dict[str, StepCosts] = {}
        self._records: dict[str, TrackRecord] = {}
        self._placement = placement
        self._speeds = MeasuredSpeeds(settings.machine)
        self.calibration_seconds = 0.0

    def costs(
        self, model: LocalModel, decoder: Decoder, reporter: Reporter, *, as_drafter: bool
    ) -> StepCosts:
        role = "drafter" if as_drafter else "target"
        subject = f"steps of {role} {model.header.fingerprint} on {self._machine}"
        if subject in self._costs:
            return self._costs[subject]
        if not self._start_afresh and (costs := calibration.load(subject, StepCosts.from_json)):
            refresh_pace(costs, decoder)
        else:
            started = time.perf_counter()
            with reporter.task(f"Timing {model.name} on this machine") as advance:
                costs = measure_costs(decoder, as_drafter=as_drafter, advance=advance)
            seconds = time.perf_counter() - started
            self.calibration_seconds += seconds
            reporter.notice(f"Timed {model.name} in {seconds:.1f} s. Later runs reuse this.")
        self._costs[subject] = costs
        return costs

    def cost_table(self, costs: StepCosts, models: Mapping[str, CostlyDrafter]) -> CostTable | None:
        """Return the first timings of the target with these drafters, which go by their keys.

        Timings that cannot be stored would differ in the next run, so then there is no table.
        """
        target, drafters = self._target.header.fingerprint, list(models.values())
        subject = f"fixed costs of {target} with {list(models)} on {self._machine}"
        restore = partial(CostTable.from_json, models=drafters)
        if not self._start_afresh and (table := calibration.load(subject, restore)):
            return table
        try:
            calibration.save(subject, CostTable.of(costs, drafters))
        except OSError:
            return None
        return calibration.load(subject, restore)

    def record(self, drafter_id: str, slot: int) -> TrackRecord:
        subject = f"guesses of {drafter_id} for {self._target.header.fingerprint}"
        if subject not in self._records:
            stored = (
                None if self._start_afresh else calibration.load(subject, TrackRecord.from_json)
            )
            self._records[subject] = stored or TrackRecord()
        return self._records[subject].for_another_slot() if slot else self._records[subject]

    def note_reply(
        self, statistics: Statistics, drafters: Sequence[str], plain_rate: float | None
    ) -> None:
        """For `fit`, which shows measured speeds in place of its estimates."""
        if statistics.later_tokens >= _TELLING_TOKENS:
            plain = plain_rate or statistics.later_tokens / statistics.plain_seconds
            rate = statistics.tokens_per_second
            self._speeds.record(self._target, self._placement, plain, drafters, rate)

    def save(self, reporter: Reporter) -> None:
        try:
            self._speeds.save()
            for subject, costs in self._costs.items():
                calibration.save(subject, costs.to_json())
            for subject, record in self._records.items():
                calibration.save(subject, record.to_json())
        except OSError as error:
            reporter.notice(f"The timings could not be saved ({error}). Check LOCALSPEC_HOME.")
