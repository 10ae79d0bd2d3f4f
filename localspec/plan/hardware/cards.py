"""This machine's GPUs as its system lists them, without llama.cpp."""

import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from localspec.plan.hardware.known import find_device
from localspec.plan.hardware.machine import CUDA, METAL, VULKAN
from localspec.reporting import GIB

_AMD, _INTEL = 0x1002, 0x8086
_VENDORS = {_AMD: "AMD", _INTEL: "Intel", 0x10DE: "NVIDIA"}
_STRIX_HALO = (_AMD, 0x1586)  # It is built into a processor, but has a card's bandwidth.
_LEAST_OWN_MEMORY = 3.5 * GIB  # Any less is a part of the RAM, or too little to matter.
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"


@dataclass(frozen=True)
class Card:
    name: str
    backend: str
    memory: tuple[int, int] | None
    """The card has these total and free bytes, or 0 if unknown. None means it shares the RAM."""
    pays: bool = True
    """The card is faster than the CPU, which most built-in GPUs are not."""
    bus_id: str | None = None
    driver: int = 0
    """NVIDIA's driver supports this CUDA version, where 12040 is 12.4."""
    capability: tuple[int, int] = (0, 0)


def find_cards() -> list[Card]:
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return [Card("Apple GPU", METAL, None)]
    nvidia, listed = nvidia_cards(), windows_cards() if sys.platform == "win32" else linux_cards()
    return nvidia + [card for card in listed if not (nvidia and "NVIDIA" in card.name)]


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
    driver, capability = 0, (0, 0)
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
    with suppress(pynvml.NVMLError):
        driver = pynvml.nvmlSystemGetCudaDriverVersion()
        capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    name = pynvml.nvmlDeviceGetName(handle)
    return Card(name, CUDA, memory, bus_id=bus_id, driver=driver, capability=capability)


def linux_cards(drm: Path = Path("/sys/class/drm")) -> list[Card]:
    cards = []
    for device in sorted(drm.glob("card[0-9]/device")):
        vendor, model, total, used = (
            _number(device / name)
            for name in ("vendor", "device", "mem_info_vram_total", "mem_info_vram_used")
        )
        if (vendor, model) == _STRIX_HALO:
            cards.append(Card("AMD Radeon 8060S", VULKAN, None))
        elif vendor in _VENDORS:
            # Only AMD's driver tells the memory. Intel's built-in GPU is always on the first bus.
            is_built_in = vendor == _INTEL and device.resolve().name.startswith("0000:00:")
            pays = total > _LEAST_OWN_MEMORY if vendor == _AMD else not is_built_in
            cards.append(Card(f"{_VENDORS[vendor]} GPU", VULKAN, (total, total - used), pays))
    return cards


def _number(path: Path) -> int:
    with suppress(OSError, ValueError):
        return int(path.read_text(), 0)
    return 0


def windows_cards() -> list[Card]:
    cards = []
    for adapter in _display_adapters():
        vendor = re.search(r"(?i)ven_([0-9a-f]{4})", str(adapter.get("MatchingDeviceId")))
        name, size = str(adapter.get("DriverDesc")), adapter.get("HardwareInformation.qwMemorySize")
        total = size if isinstance(size, int) else 0
        if (known := find_device(name)) and known.unified:
            cards.append(Card(name, VULKAN, None))
        elif vendor and int(vendor[1], 16) in _VENDORS:
            pays = bool(known) or total > _LEAST_OWN_MEMORY
            cards.append(Card(name, VULKAN, (total, total), pays))
    return cards


def _display_adapters() -> list[dict[str, object]]:
    """Return the registry's values for each adapter."""
    adapters = list[dict[str, object]]()
    if sys.platform == "win32":
        import winreg

        for index in range(16):
            path = rf"{_DISPLAY_ADAPTERS}\{index:04}"
            with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
                values = (winreg.EnumValue(key, n) for n in range(winreg.QueryInfoKey(key)[1]))
                adapters.append({name: value for name, value, _ in values})
    return adapters
