"""The machine, the files and the settings on which a benchmark ran."""

import platform
from dataclasses import dataclass
from typing import NamedTuple

from localspec import __version__
from localspec.llm.pair import Pair
from localspec.models.gguf.filenames import is_gguf_name
from localspec.models.gguf.local import LocalModel
from localspec.plan.hardware import limits
from localspec.plan.hardware.detect import detect
from localspec.runtime.library import devices, kernels, native


@dataclass(frozen=True)
class GpuInfo:
    name: str
    backend: str
    bytes: int
    used: bool


@dataclass(frozen=True)
class ModelFile:
    name: str
    role: str
    bytes: int
    """This counts all of its shards."""

    @classmethod
    def of(cls, model: LocalModel, role: str) -> "ModelFile":
        name = model.shards[0].name  # Ollama names a file by its hash.
        return cls(name if is_gguf_name(name) else model.name, role, model.size)


@dataclass(frozen=True, kw_only=True)
class Conditions:
    model: str
    backend: str
    cpu: str
    gpus: tuple[GpuInfo, ...]
    ram_bytes: int
    threads: int
    gpu_layers: int
    cpu_experts: int
    kernels: str
    system: str
    python: str
    version: str
    llama_cpp_python: str
    context: int
    kv_type: str

    @classmethod
    def of(cls, pair: Pair) -> "Conditions":
        plan, found = pair.plan, detect()
        holders = {gpu.name for gpu in plan.machine_for(plan.placement(plan.target)).gpus}
        return cls(
            model=pair.target.name,
            backend=pair.backend,
            cpu=devices.cpu().name.strip(),
            gpus=tuple(
                GpuInfo(gpu.name, gpu.backend, gpu.total, gpu.name in holders)
                for gpu in (*found.gpus, *found.idle_gpus)
            ),
            ram_bytes=limits.ram()[0],
            threads=plan.machine.threads,
            gpu_layers=plan.config.gpu_layers if plan.machine.gpus else 0,
            cpu_experts=plan.config.cpu_experts,
            kernels=kernels.in_use().name,
            system=f"{platform.system()} {platform.machine()}",
            python=platform.python_version(),
            version=__version__,
            llama_cpp_python=native.VERSION,
            context=pair.config.ctx,
            kv_type=pair.config.kv_type,
        )


class RunSettings(NamedTuple):
    command: tuple[str, ...]
    """These words are fit to be posted."""
    workload: str
    sweep: str | None
    max_tokens: int
    temperature: float
    seed: int
