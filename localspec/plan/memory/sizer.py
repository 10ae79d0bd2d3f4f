"""The best account of a context's buffers that can be had: a dry run, or else the formulas."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from localspec.config import Placement
from localspec.drafters.head_spec import HeadSpec
from localspec.errors import CrashError, LocalspecError
from localspec.models.gguf.local import LocalModel
from localspec.models.gguf.model import GgufModel, RemoteModel
from localspec.models.info import ModelInfo
from localspec.plan.hardware.machine import Machine
from localspec.plan.hardware.probe import probe
from localspec.plan.memory.buffers import LONGEST_CONTEXT, estimate_buffers
from localspec.plan.memory.footprint import weights_on_cpu
from localspec.runtime.dry_run import CPU_ALONE, DryHead, DryRun
from localspec.runtime.layout import Buffers, Layout
from localspec.runtime.library.installation import is_installed


class BufferSizer(ExitStack):
    """Use as a context manager: leaving it ends the dry run and deletes the sparse copies."""

    def __init__(self, *, dry_runs: bool = True) -> None:
        super().__init__()
        self.dry_runs = dry_runs and is_installed()  # Planning for another machine does without.
        self._dry_run: DryRun | None = None
        self._shards: dict[str, tuple[Path, ...] | None] = {}  # by fingerprint
        self._measured: dict[tuple[str, Layout, Placement, DryHead | None], Buffers] = {}

    def can_dry_run(self, model: ModelInfo, layout: Layout) -> bool:
        return self._files(model.gguf, layout) is not None

    def buffers(
        self, model: ModelInfo, layout: Layout, machine: Machine, placement: Placement
    ) -> Buffers:
        def by_formula() -> Buffers:
            streamed = max(weights_on_cpu(model.weights, placement)) if machine.gpus else 0
            return estimate_buffers(model.shape, layout, gpus=len(machine.gpus), streamed=streamed)

        if not self.can_dry_run(model, layout):
            return by_formula()
        # A long batch brings the CPU's weights to the GPU a layer at a time. So the compute buffer
        # is that of one kind of layer, and dry runs at the two ends serve every count.
        layers = model.shape.layers
        gpu_layers = 2 if 0 <= placement.gpu_layers <= layers else -1
        cpu_experts = layers if placement.cpu_experts else 0
        measured = _corrected(
            self._measure(model, layout, machine, Placement(gpu_layers, cpu_experts)),
            self._measure(model, layout, machine, Placement(gpu_layers)),
        )
        return measured if _is_faithful(machine) else _corrected(measured, by_formula())

    def head_buffers(
        self, target: ModelInfo, spec: HeadSpec, layout: Layout, machine: Machine
    ) -> Buffers:
        """`layout` is the target's."""
        head, wiring = spec.info, spec.wiring
        formula = estimate_buffers(head.shape, wiring.layout(layout), gpus=len(machine.gpus))
        if not self.can_dry_run(target, layout):
            return formula
        if (shards := () if spec.is_inside else self._files(head.gguf, layout)) is None:
            return formula
        joined = DryHead(spec.name, tuple(map(str, shards)), wiring)
        measured = self._measure(target, layout, machine, Placement(), joined)
        if wiring.shares_cache:  # The head's context reports the target's cache.
            measured = replace(measured, kv_cache=0)
        return measured if _is_faithful(machine) else _corrected(measured, formula)

    def try_projector(self, model: LocalModel, projector: Path, layout: Layout) -> None:
        """Raise an error if llama.cpp refuses the projector for this model, or crashes on it."""
        with self._child() as child:
            child.measure(model.name, model.shards, layout, projector=str(projector))

    def _measure(
        self,
        info: ModelInfo,
        layout: Layout,
        machine: Machine,
        placement: Placement,
        head: DryHead | None = None,
    ) -> Buffers:
        model, shards = info.gguf, self._files(info.gguf, layout)
        assert model and shards, "callers ask `can_dry_run` first"
        if not machine.detected or all(gpu.is_remote for gpu in machine.gpus):
            placement = CPU_ALONE
        key = model.header.fingerprint, layout, placement, head
        if key not in self._measured:
            with self._child() as child:
                self._measured[key] = child.measure(
                    model.name, shards, layout, placement=placement, head=head
                )
        return self._measured[key]

    @contextmanager
    def _child(self) -> Iterator[DryRun]:
        """A crash is put down to the file only if llama.cpp runs a sound one."""
        if self._dry_run is None or not self._dry_run.alive:
            self._dry_run = DryRun()
            self.callback(self._dry_run.close)
        try:
            yield self._dry_run
        except CrashError:
            try:
                probe()
            except LocalspecError as error:
                cause = f"This build of llama.cpp runs no model here. {error.cause}"
                raise LocalspecError(cause, error.fix) from None
            raise

    def _files(self, model: GgufModel | None, layout: Layout) -> tuple[Path, ...] | None:
        if layout.cells > LONGEST_CONTEXT or not self.dry_runs:
            return None
        if isinstance(model, LocalModel):
            return model.shards
        if not isinstance(model, RemoteModel):  # a catalog's entry, or a checkpoint to convert
            return None
        if (key := model.header.fingerprint) not in self._shards:
            folder = self.enter_context(tempfile.TemporaryDirectory(prefix="localspec-"))
            self._shards[key] = model.write_sparse_copy(Path(folder))
        return self._shards[key]


def _is_faithful(machine: Machine) -> bool:
    """A dry run is on one GPU, or on the CPU if the GPU is remote or only described."""
    is_one_here = machine.detected and len(machine.gpus) == 1 and not machine.has_workers
    return not machine.gpus or is_one_here


def _corrected(measured: Buffers, estimated: Buffers) -> Buffers:
    return replace(
        measured,
        compute=max(measured.compute, estimated.compute),
        host_compute=max(measured.host_compute, estimated.host_compute),
    )
