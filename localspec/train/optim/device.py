"""Where PyTorch trains, and in what precision."""

import gc
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from localspec.errors import LocalspecError
from localspec.plan.hardware.machine import Machine
from localspec.reporting import Reporter

_EFFICIENCY = 0.3  # of a training step, against a bare matrix product on a CPU
_SLOW_SECONDS = 0.2
_INSTALL = "pytorch.org has the command that installs a build for your GPU."


@dataclass(frozen=True)
class TorchDevice:
    place: torch.device
    precision: torch.dtype
    speed: float
    """Training may expect so many operations a second."""
    free: int
    memory_name: str

    def autocast(self) -> torch.autocast:
        is_reduced = self.precision != torch.float32
        return torch.autocast(self.place.type, torch.bfloat16, enabled=is_reduced)

    def leaving(self, machine: Machine) -> Machine:
        """PyTorch keeps some of a card's memory for as long as the process lives."""
        if self.place.type != "cuda" or not machine.gpus:
            return machine
        first, *others = machine.gpus
        return replace(machine, gpus=(replace(first, free=min(first.free, self.free)), *others))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Afterwards its memory is llama.cpp's again."""
        try:
            yield
        except RuntimeError as error:
            if "memory" not in str(error).lower():
                raise
            raise LocalspecError(
                f"PyTorch ran out of {self.memory_name}.",
                "Close other programs or add --train-on cpu, and the same command resumes.",
            ) from error
        finally:
            gc.collect()
            if self.place.type != "cpu":
                getattr(torch, self.place.type).empty_cache()


def choose_device(wanted: str | None, machine: Machine, reporter: Reporter) -> TorchDevice:
    # On a CPU, oneDNN keeps a kernel for each shape, and ours seldom recur. They would take 1 GB.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "16")
    torch.set_num_threads(machine.threads)
    usable = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    kind = wanted or next(name for name, is_usable in usable.items() if is_usable)
    if not usable[kind]:
        raise LocalspecError(f"This PyTorch ({torch.__version__}) cannot use {kind}.", _INSTALL)
    if not wanted and kind == "cpu" and (gpus := machine.gpus or machine.idle_gpus):
        reporter.notice(
            f"This PyTorch cannot use the {gpus[0].name}, so the CPU trains. {_INSTALL}"
        )
    # bfloat16 is twice as fast where the hardware has it, and far slower where it is emulated.
    place = torch.device(kind)
    precisions = [torch.float32] if kind == "mps" else [torch.float32, torch.bfloat16]
    speeds = {each: _speed(place, each) for each in precisions}
    is_reduced = speeds.get(torch.bfloat16, 0) > 1.2 * speeds[torch.float32]
    precision = torch.bfloat16 if is_reduced else torch.float32
    free, name = machine.ram or 0, "RAM"
    if kind == "cuda":
        torch.cuda.empty_cache()
        free, name = torch.cuda.mem_get_info()[0], "VRAM"
    elif kind == "mps":
        free, name = min(free, torch.mps.recommended_max_memory()), "unified memory"
    return TorchDevice(place, precision, _EFFICIENCY * speeds[precision], free, name)


def _speed(place: torch.device, precision: torch.dtype) -> float:
    """Return a matrix product's operations a second, or 0 if the device lacks that type."""
    size, least = 512 if place.type == "cpu" else 4096, math.inf
    try:
        matrix = torch.ones(size, size, dtype=precision, device=place)
        for _ in range(5):
            started = time.perf_counter()
            (matrix @ matrix)[0, 0].item()  # which waits for a GPU
            least = min(least, time.perf_counter() - started)
            if least > _SLOW_SECONDS and precision != torch.float32 and place.type == "cpu":
                break
    except (RuntimeError, TypeError):
        return 0.0
    return 2 * size**3 / least
