"""What the planner needs to know of a machine."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from localspec.config import LoadConfig
from localspec.errors import LocalspecError
from localspec.reporting import GIB, MIB

# These are ggml's names of its backends.
CPU, CUDA, METAL, VULKAN, ROCM, RPC = "CPU", "CUDA", "Metal", "Vulkan", "ROCm", "RPC"
GPU_SHARE, _RAM_SHARE = 0.95, 0.75  # of the free memory, for a plan that leaves headroom


@dataclass(frozen=True)
class Gpu:
    name: str
    backend: str
    total: int
    """With unified memory, this is all of the machine's."""
    free: int
    bandwidth: tuple[float, float]
    """The GPU's memory has at least and at most so many GB/s."""
    unified: bool = False
    is_assumed: bool = False
    """The bandwidth is only that of a typical device with as much memory."""

    @property
    def is_remote(self) -> bool:
        return self.backend == RPC


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]
    """The devices of RPC workers come first."""
    ram: int | None
    """A model may take so many bytes. None means that the user's description leaves it open."""
    threads: int
    detected: bool = False
    idle_gpus: tuple[Gpu, ...] = ()
    """These GPUs are present, but out of this build's reach."""
    stock_kernels: bool = False
    ram_gbps: float | None = None
    """The user gave this bandwidth for the RAM."""

    @property
    def budget(self) -> int:
        return sum(gpu.free for gpu in self.gpus) if self.gpus else self.ram or 0

    @property
    def unified(self) -> bool:
        return any(gpu.unified for gpu in self.gpus)

    @property
    def is_mac(self) -> bool:
        return self.unified and self.gpus[-1].backend == METAL

    @property
    def has_workers(self) -> bool:
        return any(gpu.is_remote for gpu in self.gpus)

    def only(self, indexes: Iterable[int]) -> Self:
        return replace(self, gpus=tuple(self.gpus[index] for index in indexes))

    @functools.cached_property
    def with_headroom(self) -> "Machine":
        """Free memory changes from hour to hour, and everything else needs RAM too."""
        gpus = tuple(replace(gpu, free=int(gpu.free * GPU_SHARE)) for gpu in self.gpus)
        ram = self.ram if self.unified else self.ram and int(self.ram * _RAM_SHARE)
        return replace(self, gpus=gpus, ram=ram)

    def with_config(self, config: LoadConfig) -> Self:
        machine = replace(self, threads=config.threads or self.threads)
        if config.gpu_layers != 0:
            self._check_devices(config)
            return machine
        if config.shares or config.rpc or config.draft_device.isdigit():
            cause = "--gpu-layers 0 leaves nothing for --tensor-split, --draft-device or --rpc."
            raise LocalspecError(cause, "Give one or the other.")
        if self.ram is None:
            raise LocalspecError("--gpu-layers 0 puts the whole model in RAM.", "Add --ram GB.")
        return replace(machine, gpus=(), idle_gpus=())

    def _check_devices(self, config: LoadConfig) -> None:
        names = ", ".join(f"{index} is {gpu.name}" for index, gpu in enumerate(self.gpus))
        fix = f"Here {names}." if names else "No GPU is in use: see `localspec doctor`."
        if len(config.shares) > len(self.gpus):
            raise LocalspecError(f"--tensor-split is for {len(config.shares)} GPUs.", fix)
        if config.shares and not any(config.shares):
            raise LocalspecError("--tensor-split gives no GPU a share.", "Make one more than 0.")
        if config.draft_device.isdigit() and int(config.draft_device) >= len(self.gpus):
            raise LocalspecError(f"--draft-device {config.draft_device} names no GPU.", fix)

    def with_highest_wired_limit(self) -> Self | None:
        """Give a Mac's GPU all that the system can spare, if that is more than it has."""
        if not self.is_mac or not self.ram or self.ram <= self.gpus[-1].free:
            return None
        return replace(self, gpus=(*self.gpus[:-1], replace(self.gpus[-1], free=self.ram)))


def spare_mac_memory(total: int) -> int:
    """Wiring more than this would starve macOS."""
    return max(0, total - max(3 * GIB, total // 10))


def wired_limit_command(needed: int) -> str:
    return f"sudo sysctl iogpu.wired_limit_mb={math.ceil(needed / (256 * MIB)) * 256}"
