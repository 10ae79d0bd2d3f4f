"""This machine's GPUs, whether or not ggml can use them, and its free memory."""

import functools
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from localspec.plan.hardware import limits
from localspec.plan.hardware.known import bandwidth
from localspec.plan.hardware.machine import METAL, Gpu, Machine, spare_mac_memory
from localspec.reporting import GIB
from localspec.runtime import devices, kernels
from localspec.runtime.devices import Device

_AMD = "0x1002"


@dataclass(frozen=True)
class Card:
    name: str
    memory: tuple[int, int] | None
    bus_id: str | None = None


@functools.cache
def detect() -> Machine:
    """The result is that of the first call, which comes before anything is loaded."""
    nvidia = nvidia_cards()  # First, because asking ggml takes memory on each card.
    usable, ram = devices.gpus(), limits.ram()
    if usable:
        gpus = tuple(_usable_gpu(device, nvidia, ram) for device in usable)
        idle: tuple[Gpu, ...] = ()
    else:
        present = [(card, "CUDA") for card in nvidia] or [(card, "Vulkan") for card in amd_cards()]
        if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
            present = [(Card("Apple GPU", None), METAL)]
        gpus, idle = (), tuple(_gpu(card.name, kind, card.memory, ram) for card, kind in present)
    # macOS keeps little memory free, and makes room when asked.
    is_mac = any(gpu.unified and gpu.backend == METAL for gpu in gpus)
    free = max(gpus[0].free, spare_mac_memory(ram[0])) if is_mac else ram[1]
    threads, stock = limits.default_threads(), not kernels.in_use().are_ours
    return Machine(gpus, free, threads, detected=True, idle_gpus=idle, stock_kernels=stock)


def _usable_gpu(device: Device, nvidia: Sequence[Card], ram: tuple[int, int]) -> Gpu:
    total, available = ram
    if device.backend == METAL and device.name.startswith("Apple"):
        return _gpu(device.name, METAL, None, (total, device.free))
    card = next((card for card in nvidia if card.bus_id and card.bus_id == device.bus_id), None)
    if device.integrated or (card and card.memory is None) or not (card or device.total):
        free = min(available, device.free or available)
        return _gpu(device.name, device.backend, None, (total, free))
    memory = device.total, device.free
    # CUDA on Windows does not see what other programs hold. A slice of a card is not the card.
    if card and card.memory and (not device.total or device.total > card.memory[0] * 0.9):
        memory = card.memory
    return _gpu(device.name, device.backend, memory, ram)


def _gpu(name: str, backend: str, own: tuple[int, int] | None, shared: tuple[int, int]) -> Gpu:
    total, free = own or shared
    speed = bandwidth(name, total, unified=own is None, apple=backend == METAL)
    return Gpu(name, backend, total, free, speed, unified=own is None)


def nvidia_cards() -> list[Card]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return []
    cards = []
    with suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # One that is lost or forbidden hides no other.
                cards.append(_nvidia_card(pynvml.nvmlDeviceGetHandleByIndex(index)))
        pynvml.nvmlShutdown()
    return cards


def _nvidia_card(handle: Any) -> Card:
    memory = bus_id = None
    with suppress(pynvml.NVMLError):
        report = pynvml.nvmlDeviceGetMemoryInfo(handle)
        # Not the total less what is used: the driver's own part counts as neither.
        memory = (int(report.total), int(report.free)) if report.total else None
    with suppress(pynvml.NVMLError):
        # Some unified devices report a small carve-out. ATS gives them away.
        if pynvml.nvmlDeviceGetAddressingMode(handle) == pynvml.NVML_DEVICE_ADDRESSING_MODE_ATS:
            memory = None
    with suppress(pynvml.NVMLError):
        pci = pynvml.nvmlDeviceGetPciInfo(handle)
        bus_id = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"  # as ggml writes it
    return Card(pynvml.nvmlDeviceGetName(handle), memory, bus_id)


def amd_cards(drm: Path = Path("/sys/class/drm")) -> list[Card]:
    """This works on Linux. Those with under 4 GB are built into a processor, and gain little."""
    cards = []
    for device in sorted(drm.glob("card[0-9]/device")):
        with suppress(OSError, ValueError):
            total, used = (
                int((device / f"mem_info_vram_{part}").read_text()) for part in ("total", "used")
            )
            if (device / "vendor").read_text().strip() == _AMD and total > 3.5 * GIB:
                cards.append(Card("AMD GPU", (total, total - used)))
    return cards
