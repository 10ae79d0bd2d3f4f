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
from localspec.plan.hardware.machine import Machine
from localspec.plan.hardware.probe import probe
from localspec.plan.memory.buffers import LONGEST_CONTEXT, estimate_buffers
from localspec.runtime.dry_run import CPU_ALONE, DryHead, DryRun
from localspec.runtime.layout import Buffers, Layout
from localspec.runtime.library.installation import is_installed


class BufferSizer(ExitStack):
    """Use as a context manager: leaving it ends the dry run and deletes the sparse copies."""

    def __init__(self) -> None:
        super().__init__()
        self._has_runtime = is_installed()  # Planning for another machine does without.
        self._dry_run: DryRun | None = None
        self._shards: dict[str, tuple[Path, ...] | None] = {}  # by fingerprint
        self._measured: dict[tuple[str, Layout, Placement, DryHead | None], Buffers] = {}

    def can_dry_run(self, model: GgufModel, context: int) -> bool:
        return self._files(model, context) is not None

    def buffers(
        self,
        model: GgufModel,
        layout: Layout,
        machine: Machine,
        placement: Placement,
        streamed: int,
    ) -> Buffers:
        def by_formula() -> Buffers:
            return estimate_buffers(model.shape, layout, gpus=len(machine.gpus), streamed=streamed)

        # A long batch brings the CPU's weights to the GPU a layer at a time. So the compute buffer
        # is that of one kind of layer, and dry runs at the two ends serve every count.
        layers = model.shape.layers
        gpu_layers = 2 if 0 <= placement.gpu_layers <= layers else -1
        trials = (
            Placement(gpu_layers, layers * bool(placement.cpu_experts)),
            Placement(gpu_layers),
        )
        found = [each for it in trials if (each := self._measure(model, layout, machine, it))]
        if not found:
            return by_formula()
        measured = _corrected(*found)
        return measured if _is_faithful(machine) else _corrected(measured, by_formula())

    def head_buffers(
        self, target: GgufModel, spec: HeadSpec, layout: Layout, machine: Machine, formula: Buffers
    ) -> Buffers:
        """`layout` is the target's, and `formula` is the answer if there can be no dry run."""
        if (head := spec.info.gguf) is None:
            return formula
        if (shards := () if spec.is_inside else self._files(head, layout.cells)) is None:
            return formula
        joined = DryHead(spec.name, tuple(map(str, shards)), spec.wiring)
        if (measured := self._measure(target, layout, machine, Placement(), joined)) is None:
            return formula
        if spec.wiring.shares_cache:  # It reports the target's.
            measured = replace(measured, kv_cache=0)
        return measured if _is_faithful(machine) else _corrected(measured, formula)

    def try_projector(self, model: LocalModel, projector: Path, layout: Layout) -> None:
        """Raise an error if llama.cpp refuses it for this model, or crashes on it."""
        with self._child() as child:
            child.measure(model.name, model.shards, layout, projector=str(projector))

    def _measure(
        self,
        model: GgufModel,
        layout: Layout,
        machine: Machine,
        placement: Placement,
        head: DryHead | None = None,
    ) -> Buffers | None:
        if (shards := self._files(model, layout.cells)) is None:
            return None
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

    def _files(self, model: GgufModel, context: int) -> tuple[Path, ...] | None:
        if context > LONGEST_CONTEXT or not self._has_runtime:
            return None
        if isinstance(model, LocalModel):
            return model.shards
        if not isinstance(model, RemoteModel):  # a checkpoint that is yet to be converted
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
