"""The devices that localspec knows by name, from devices.toml."""

import difflib
import functools
import re
from pathlib import Path
from typing import Literal

import msgspec

from localspec.models.gguf.shape import Record
from localspec.reporting import GIB

Vendor = Literal["apple", "nvidia", "amd"]

_PLAIN_LAPTOP_GBPS = 60.0
_FILLER = re.compile(r"nvidia|geforce|amd|radeon|apple|graphics|rtx|rx|\(.*?\)|[^a-z0-9]")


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


def bandwidth(name: str, memory: int, *, unified: bool, apple: bool) -> tuple[float, float]:
    """An unknown device gets the range of its kind, among those with about as much memory."""
    if device := find_device(name):
        return min(device.gbps), max(device.gbps)
    kind = [
        each
        for each in known_devices()
        if (each.unified, each.vendor == "apple") == (unified, apple and unified)
    ]
    size = min((gib for each in kind for gib in each.gib), key=lambda gib: abs(gib * GIB - memory))
    figures = [gbps for each in kind if size in each.gib for gbps in each.gbps]
    if unified and not apple:  # Most such GPUs are far slower than the few that are listed.
        figures.append(_PLAIN_LAPTOP_GBPS)
    return min(figures), max(figures)


@functools.cache
def _by_key() -> dict[str, KnownDevice]:
    return {_key(name): each for each in known_devices() for name in (each.name, *each.aliases)}


def _key(name: str) -> str:
    return _FILLER.sub("", name.lower())
