"""The devices that localspec knows by name, from devices.toml."""

import difflib
import functools
import re
import statistics
from pathlib import Path
from typing import Literal

import msgspec

from localspec.models.gguf.shape import Record
from localspec.plan.hardware.machine import METAL, Gpu
from localspec.reporting import GIB

Vendor = Literal["apple", "nvidia", "amd", "intel"]

_BUILT_IN_GBPS = 60.0  # Most such GPUs are far slower than the few that are listed.
_FILLER = re.compile(
    r"nvidia|geforce|amd|radeon|apple|intel|arc|graphics|gpu|rtx|gtx|rx|\(.*?\)|[^a-z0-9]"
)


class KnownDevice(Record, frozen=True):
    name: str
    gib: tuple[int, ...]
    gbps: tuple[float, ...]
    unified: bool = False
    aliases: tuple[str, ...] = ()
    vendor: Vendor = "nvidia"


@functools.cache
def known_devices() -> tuple[KnownDevice, ...]:
    text = Path(__file__).with_name("devices.toml").read_bytes()
    by_vendor = msgspec.toml.decode(text, type=dict[Vendor, list[KnownDevice]])
    return tuple(
        msgspec.structs.replace(device, vendor=vendor, unified=device.unified or vendor == "apple")
        for vendor, devices in by_vendor.items()
        for device in devices
    )


def find_device(name: str) -> KnownDevice | None:
    """The name may be a driver's or a person's. A laptop's GPU is not its desktop namesake."""
    return _by_key().get(_key(name))


def nearest_device(name: str) -> KnownDevice | None:
    nearest = difflib.get_close_matches(_key(name), _by_key(), n=1)
    return _by_key()[nearest[0]] if nearest else None


def gpu_named(name: str, backend: str, total: int, free: int, *, unified: bool) -> Gpu:
    """An unknown device gets the median bandwidth of its kind, with about as much memory."""
    if device := find_device(name):
        return Gpu(name, backend, total, free, (min(device.gbps), max(device.gbps)), unified)
    gbps = _BUILT_IN_GBPS
    if backend == METAL or not unified:
        kind = _macs() if unified else _cards(name)
        sizes = (gib for each in kind for gib in each.gib)
        size = min(sizes, key=lambda gib: abs(gib * GIB - total))
        gbps = statistics.median_low(rate for it in kind if size in it.gib for rate in it.gbps)
    return Gpu(name, backend, total, free, (gbps, gbps), unified, is_assumed=True)


def _macs() -> list[KnownDevice]:
    return [each for each in known_devices() if each.vendor == "apple"]


def _cards(like: str) -> list[KnownDevice]:
    is_laptop = "laptop" in _key(like)
    return [it for it in known_devices() if not it.unified and ("Laptop" in it.name) == is_laptop]


@functools.cache
def _by_key() -> dict[str, KnownDevice]:
    return {_key(name): each for each in known_devices() for name in (each.name, *each.aliases)}


def _key(name: str) -> str:
    return _FILLER.sub("", name.lower().replace("mobile", "laptop"))
