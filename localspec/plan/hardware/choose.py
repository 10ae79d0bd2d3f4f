"""The machine that the flags mean: this one, or one from --vram, --unified, --ram and --device."""

import os
from collections.abc import Sequence

from localspec.config import LoadConfig
from localspec.errors import LocalspecError
from localspec.plan.hardware.known import KnownDevice, bandwidth, find_device, nearest_device
from localspec.plan.hardware.machine import METAL, Gpu, Machine, spare_mac_memory
from localspec.reporting import GIB, MIB, Reporter

_ASSUMED_CORES = 8
# A card's driver keeps a share of it, and a desktop takes some more.
_DRIVER_SHARE, _DESKTOP_BYTES = 0.025, 384 * MIB
_SYSTEM_BYTES = 2 * GIB  # of RAM
_BACKENDS = {"apple": METAL, "nvidia": "CUDA", "amd": "Vulkan"}


def this_machine(config: LoadConfig, reporter: Reporter) -> Machine:
    """Detect this machine, and warn if it has a GPU that stays idle."""
    from localspec.plan.hardware.build_advice import advise  # These load llama.cpp.
    from localspec.plan.hardware.detect import detect

    machine = detect().with_config(config)
    is_hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if (advice := advise(machine)) and not is_hidden_on_purpose:
        reporter.notice(advice.problem, command=advice.command)
    return machine


def describe(
    reporter: Reporter,
    *,
    vram: Sequence[int] = (),
    unified: int | None = None,
    ram: int | None = None,
    device: str | None = None,
) -> Machine:
    """`vram` has a size for each card. RAM alone describes a machine without a GPU."""
    known = _look_up(device, reporter, has_size=bool(vram or unified)) if device else None
    if known and ((vram or ram) if known.unified else unified):
        memory, flag = ("unified", "--unified") if known.unified else ("its own", "--vram")
        raise LocalspecError(f"The {known.name} has {memory} memory.", f"Give it with {flag}.")
    if known and not (vram or unified):
        size = _smallest_size(known, reporter)
        vram, unified = ((), size) if known.unified else ((size,), None)

    name = known.name if known else device
    backend = _BACKENDS[known.vendor if known else "apple" if unified else "nvidia"]
    if unified:
        return _unified_machine(name or "Mac", backend, unified)
    cards = tuple(_card(name or "GPU", backend, size) for size in vram)
    return Machine(cards, ram and ram - min(_SYSTEM_BYTES, ram // 4), _ASSUMED_CORES)


def metal_working_set(total: int) -> int:
    """macOS has long granted the GPU this much. Version 26 may grant up to a sixth more."""
    return total * 2 // 3 if total <= 32 * GIB else total * 3 // 4


def _card(name: str, backend: str, total: int) -> Gpu:
    free = max(total // 2, round(total * (1 - _DRIVER_SHARE)) - _DESKTOP_BYTES)
    return Gpu(name, backend, total, free, bandwidth(name, total, unified=False, apple=False))


def _unified_machine(name: str, backend: str, total: int) -> Machine:
    apple = backend == METAL
    free = metal_working_set(total) if apple else total * 7 // 8
    speed = bandwidth(name, total, unified=True, apple=apple)
    gpu = Gpu(name, backend, total, free, speed, unified=True)
    return Machine((gpu,), max(free, spare_mac_memory(total)) if apple else free, _ASSUMED_CORES)


def _look_up(name: str, reporter: Reporter, *, has_size: bool) -> KnownDevice | None:
    if known := find_device(name):
        return known
    nearest = nearest_device(name)
    cause = f'No device is known as "{name}".'
    if nearest:
        cause += f" The nearest name is {nearest.name}."
    if not has_size:
        raise LocalspecError(cause, "Correct it, or add its memory with --vram or --unified.")
    reporter.notice(f"{cause} Speeds are those of others with as much memory.")
    return None


def _smallest_size(device: KnownDevice, reporter: Reporter) -> int:
    if len(device.gib) > 1:
        flag = "--unified" if device.unified else "--vram"
        reporter.notice(
            f"The {device.name} comes with {', '.join(map(str, device.gib[:-1]))} or "
            f"{device.gib[-1]} GB. Planning for {device.gib[0]}; {flag} says otherwise."
        )
    return device.gib[0] * GIB
