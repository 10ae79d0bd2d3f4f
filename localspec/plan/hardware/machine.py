"""What the planner needs to know of a machine."""

import math
from dataclasses import dataclass, replace
from typing import Self

from localspec.config import LoadConfig
from localspec.errors import LocalspecError
from localspec.reporting import GIB, MIB

METAL = "Metal"


@dataclass(frozen=True)
class Gpu:
    name: str
    backend: str
    total: int
    """With unified memory, this is all of the machine's."""
    free: int
    bandwidth: tuple[float, float]
    """Its memory has at least and at most so many GB/s."""
    unified: bool = False


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]
    ram: int | None
    """A model may take so many bytes. None means that the user's description leaves it open."""
    threads: int
    detected: bool = False
    idle_gpus: tuple[Gpu, ...] = ()
    """These are present, but out of this build's reach."""
    stock_kernels: bool = False

    @property
    def budget(self) -> int:
        return sum(gpu.free for gpu in self.gpus) if self.gpus else self.ram or 0

    @property
    def unified(self) -> bool:
        return any(gpu.unified for gpu in self.gpus)

    @property
    def is_mac(self) -> bool:
        return self.unified and self.gpus[0].backend == METAL

    def with_config(self, config: LoadConfig) -> Self:
        machine = replace(self, threads=config.threads or self.threads)
        if config.gpu_layers != 0:
            return machine
        if self.ram is None:
            raise LocalspecError("--gpu-layers 0 puts the whole model in RAM.", "Add --ram GB.")
        return replace(machine, gpus=(), idle_gpus=())

    def with_highest_wired_limit(self) -> Self | None:
        """Give a Mac's GPU all that the system can spare, if that is more than it has."""
        if not self.is_mac or not self.ram or self.ram <= self.budget:
            return None
        return replace(self, gpus=(replace(self.gpus[0], free=self.ram),))


def spare_mac_memory(total: int) -> int:
    """Wiring more than this would starve macOS."""
    return max(0, total - max(3 * GIB, total // 10))


def wired_limit_command(needed: int) -> str:
    return f"sudo sysctl iogpu.wired_limit_mb={math.ceil(needed / (256 * MIB)) * 256}"
