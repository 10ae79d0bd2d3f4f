"""What the planner needs to know of a machine."""

import math
from dataclasses import dataclass, replace
from typing import Self

from localspec.errors import LocalspecError
from localspec.reporting import GIB, MIB

METAL = "Metal"


@dataclass(frozen=True)
class Gpu:
    name: str
    backend: str
    total: int
    """With unified memory, all of the machine's."""
    free: int
    """What a model may take."""
    bandwidth: tuple[float, float]
    """The least and the most that it may have, in GB/s."""
    unified: bool = False


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]
    ram: int | None
    """What a model may take, or None if the user's description leaves it open."""
    threads: int
    detected: bool = False
    """Whether this is the machine that we run on."""
    idle_gpus: tuple[Gpu, ...] = ()
    """Present, but out of this build's reach."""
    stock_kernels: bool = False
    """Its CPU is known to run ggml's kernels in place of localspec's."""

    @property
    def budget(self) -> int:
        return sum(gpu.free for gpu in self.gpus) if self.gpus else self.ram or 0

    @property
    def unified(self) -> bool:
        return any(gpu.unified for gpu in self.gpus)

    @property
    def is_mac(self) -> bool:
        return self.unified and self.gpus[0].backend == METAL

    def as_wished(self, gpu_layers: int | None, threads: int | None) -> Self:
        machine = replace(self, threads=threads or self.threads)
        if gpu_layers != 0:
            return machine
        if self.ram is None:
            raise LocalspecError("--gpu-layers 0 puts the whole model in RAM.", "Add --ram GB.")
        return replace(machine, gpus=(), idle_gpus=())

    def with_highest_wired_limit(self) -> Self | None:
        """A Mac whose GPU may take all that the system can spare, if that is more than now."""
        if not self.is_mac or not self.ram or self.ram <= self.budget:
            return None
        return replace(self, gpus=(replace(self.gpus[0], free=self.ram),))


def spare_mac_memory(total: int) -> int:
    """Wiring more than this would starve macOS."""
    return max(0, total - max(3 * GIB, total // 10))


def wired_limit_command(needed: int) -> str:
    return f"sudo sysctl iogpu.wired_limit_mb={math.ceil(needed / (256 * MIB)) * 256}"
