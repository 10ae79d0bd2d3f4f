"""Dealing a model's layers to several GPUs, by their bytes rather than by their number."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import sub

from localspec.plan.hardware.machine import GPU_SHARE, Gpu

_HALVINGS = 16


def speed_order(gpu: Gpu) -> tuple[bool, float]:
    """The fastest sorts first."""
    return gpu.is_remote, -gpu.bandwidth[0]


def deal(loads: Sequence[int], gpus: Sequence[Gpu], taken: Sequence[int]) -> list[int]:
    """Give each GPU a run of at least one layer, beside the bytes that are `taken` on it.

    Faster GPUs are filled up to their headroom first. Equal ones end up equally full.
    """
    ends, slowest = list(accumulate(loads, initial=0)), max(map(speed_order, gpus))
    floors = [0 if speed_order(gpu) == slowest else GPU_SHARE for gpu in gpus]

    def cuts(fullness: float) -> tuple[list[int], bool]:
        found, fits = [0], True
        for index, (gpu, floor) in enumerate(zip(gpus, floors, strict=True)):
            room = ends[found[-1]] + gpu.free * max(fullness, floor) - taken[index]
            later = len(gpus) - 1 - index
            cut = min(bisect_right(ends, room) - 1, len(loads) - later) if later else len(loads)
            found.append(max(cut, found[-1] + 1))
            fits = fits and ends[found[-1]] <= room
        return found, fits

    low, high = 0.0, 1.0
    while high < 2**_HALVINGS and not cuts(high)[1]:
        low, high = high, 2 * high
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if cuts(middle)[1] else (middle, high)
    found = cuts(high)[0]
    return list(map(sub, found[1:], found))
