"""The best account of a context's buffers that can be had: a dry run, or else the formulas."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from localspec.models.checked import Gguf
from localspec.models.local import LocalModel
from localspec.models.stand_in import DistantModel
from localspec.plan.hardware.machine import Machine
from localspec.plan.memory.buffers import LONGEST_CONTEXT, estimate_buffers
from localspec.runtime.dry_run import DryRun
from localspec.runtime.layout import Buffers, Layout


class Sizer(ExitStack):
    """Use as a context manager: leaving it ends the dry run and deletes the stand-in files."""

    def __init__(self) -> None:
        super().__init__()
        self._dry_run: DryRun | None = None
        self._shards: dict[str, tuple[Path, ...] | None] = {}  # by fingerprint
        self._measured: dict[tuple[str, Layout, bool], Buffers] = {}

    def can_dry_run(self, model: Gguf, context: int) -> bool:
        return self._files(model, context) is not None

    def buffers(self, model: Gguf, layout: Layout, machine: Machine, streamed: int) -> Buffers:
        def by_formula() -> Buffers:
            return estimate_buffers(model.shape, layout, gpus=len(machine.gpus), streamed=streamed)

        if (shards := self._files(model, layout.capacity)) is None:
            return by_formula()
        on_gpu = machine.detected and bool(machine.gpus)
        key = model.header.fingerprint, layout, on_gpu
        if key not in self._measured:
            self._measured[key] = self._child().measure(model.name, shards, layout, on_gpu=on_gpu)
        measured = self._measured[key]
        if not machine.gpus or (on_gpu and not streamed):
            return measured
        # The run was on the CPU, or with no weights on the CPU. The formula knows the difference.
        estimated = by_formula()
        return replace(
            measured,
            compute=max(measured.compute, estimated.compute),
            host_compute=max(measured.host_compute, estimated.host_compute),
        )

    def _child(self) -> DryRun:
        if self._dry_run is None or not self._dry_run.alive:
            self._dry_run = DryRun()
            self.callback(self._dry_run.close)
        return self._dry_run

    def _files(self, model: Gguf, context: int) -> tuple[Path, ...] | None:
        if context > LONGEST_CONTEXT:
            return None
        if isinstance(model, LocalModel):
            return model.shards
        assert isinstance(model, DistantModel)
        if (key := model.header.fingerprint) not in self._shards:
            folder = self.enter_context(tempfile.TemporaryDirectory(prefix="localspec-"))
            self._shards[key] = model.write_stand_in(Path(folder))
        return self._shards[key]
