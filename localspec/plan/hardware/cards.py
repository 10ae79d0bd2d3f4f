"""The GPUs that the machine has, whether or not this build can use them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from localspec.reporting import GIB

_AMD = "0x1002"


@dataclass(frozen=True)
class Card:
    name: str
    memory: tuple[int, int] | None
    """(total, free), or None if it shares the machine's RAM."""
    bus_id: str | None = None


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
    """On Linux. Those with under 4 GB are built into a processor, and gain little."""
    cards = []
    for device in sorted(drm.glob("card[0-9]/device")):
        with suppress(OSError, ValueError):
            total, used = (
                int((device / f"mem_info_vram_{part}").read_text()) for part in ("total", "used")
            )
            if (device / "vendor").read_text().strip() == _AMD and total > 3.5 * GIB:
                cards.append(Card("AMD GPU", (total, total - used)))
    return cards
