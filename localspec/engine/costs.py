"""What a step costs, by rows in the batch and by depth in the context."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from localspec.models.shape import Shape

_FIRST_BAND = 512  # tokens; each later band is as deep as all before it
_MAX_ERROR = math.log(1.4)  # one stalled step must not move an estimate far
_PACE_RATE = 0.2
_SHORTEST = 1e-5  # seconds
_MAX_COMPARISONS = 50
_TRUSTED_AFTER = 6  # comparisons, which is what a calibration counts for
# Of a multiply-add in attention on a CPU, against one with a 4-bit weight. Measured on SmolLM2.
_ATTENTION_PRICE = 3


@dataclass
class _Band:
    seconds: dict[int, float]
    comparisons: dict[int, int]
    borrowed: bool = False
    """Copied from another depth, and not yet met by any step."""


class StepCosts:
    """A table for each band of depth, corrected by every step that is taken.

    A machine's pace drifts with heat and load, while the scheduler depends on the ratios between
    sizes. So a step on its own moves the whole table, and only two neighbouring steps of different
    sizes, taken at the same pace, move a ratio.
    """

    def __init__(self, bands: dict[int, _Band]) -> None:
        self._bands = bands
        self.attention_share = 0.0
        """What each token of depth is assumed to add to a step, where none has been taken yet."""
        self._previous: tuple[_Band, int, float] | None = None

    @classmethod
    def measured(cls, seconds_by_rows: Mapping[int, float], depth: int = 0) -> Self:
        seconds = dict(sorted(seconds_by_rows.items()))
        return cls({_band_number(depth): _Band(seconds, dict.fromkeys(seconds, _TRUSTED_AFTER))})

    @classmethod
    def assumed(cls, seconds_by_rows: Mapping[int, float], depth: int) -> Self:
        """Ratios to start from, which the first steps correct."""
        seconds = dict(sorted(seconds_by_rows.items()))
        return cls({_band_number(depth): _Band(seconds, dict.fromkeys(seconds, 0), borrowed=True)})

    def table(self, depth: int) -> Mapping[int, float]:
        """Seconds for each measured batch size, smallest first. 1 is always among them."""
        return self._band(depth).seconds

    def seconds(self, rows: int, depth: int) -> float:
        table = self.table(depth)
        return table[rows] if rows in table else self.curve([rows], depth)[0]

    def curve(self, sizes: Sequence[int], depth: int) -> list[float]:
        """Seconds for each. Beyond the largest that was measured, they grow in proportion."""
        table = self.table(depth)
        within = np.interp(sizes, list(table), list(table.values()))
        seconds: list[float] = (within * np.maximum(1, np.divide(sizes, max(table)))).tolist()
        return seconds

    def knows_plain_cost(self, depth: int) -> bool:
        return self._band(depth).comparisons[1] >= _TRUSTED_AFTER

    def observe(self, rows: int, depth: int, seconds: float) -> None:
        band, previous, self._previous = self._band(depth), self._previous, None
        if rows not in band.seconds or seconds <= 0:
            return
        self._previous = band, rows, seconds
        if band.borrowed:
            band.borrowed = False
            _scale(band, seconds / band.seconds[rows])
        if previous is not None and previous[0] is band and previous[1] != rows:
            _, other_rows, other_seconds = previous
            error = _log_error(
                seconds / other_seconds, band.seconds[rows] / band.seconds[other_rows]
            )
            for size, sign in ((rows, 1), (other_rows, -1)):
                count = min(band.comparisons[size] + 1, _MAX_COMPARISONS)
                band.seconds[size] *= math.exp(sign * error / (2 * count))
                # A figure that is far off loses trust, so it is checked sooner and moves faster.
                band.comparisons[size] = count // 2 if abs(error) == _MAX_ERROR else count
        _scale(band, math.exp(_PACE_RATE * _log_error(seconds, band.seconds[rows])))

    def set_pace(self, plain_seconds: float, depth: int) -> None:
        """Carry stored ratios over to a machine on which one row now takes this long."""
        factor = plain_seconds / self.seconds(1, depth)
        for band in self._bands.values():
            _scale(band, factor)

    def to_json(self) -> dict[int, list[tuple[int, float, int]]]:
        return {
            number: [(rows, cost, band.comparisons[rows]) for rows, cost in band.seconds.items()]
            for number, band in self._bands.items()
            if not band.borrowed
        }

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        bands = {}
        for number, entries in stored.items():
            seconds = {int(rows): float(cost) for rows, cost, _ in sorted(entries)}
            comparisons = {int(rows): max(0, int(count)) for rows, _, count in entries}
            if min(seconds) != 1 or not all(1e-9 < cost < 1e6 for cost in seconds.values()):
                raise ValueError("impossible step costs")
            if not 0 <= int(number) <= _band_number(2**31) or max(seconds) > 2**16:
                raise ValueError("an impossible depth or batch")
            bands[int(number)] = _Band(seconds, comparisons)
        if not bands:
            raise ValueError("no step costs")
        return cls(bands)

    def _band(self, depth: int) -> _Band:
        number = _band_number(depth)
        if number not in self._bands:
            met = [known for known, band in self._bands.items() if not band.borrowed]
            nearest = min(met or self._bands, key=lambda known: abs(known - number))
            seconds = self._bands[nearest].seconds
            self._bands[number] = _Band(dict(seconds), dict.fromkeys(seconds, 0), borrowed=True)
            # The worst case: from the shallow end of that band to the deep end of this one.
            here, there = (
                1 + self.attention_share * _band_start(each) for each in (number + 1, nearest)
            )
            _scale(self._bands[number], here / there)
        return self._bands[number]


class FixedCosts(StepCosts):
    """No step corrects these."""

    def knows_plain_cost(self, depth: int) -> bool:
        return True

    def observe(self, rows: int, depth: int, seconds: float) -> None:
        pass


@dataclass
class Estimate:
    """The time of something that is done again and again."""

    seconds: float = 0.0

    def observe(self, seconds: float) -> None:
        expected = max(self.seconds, _SHORTEST)
        error = _log_error(max(seconds, _SHORTEST), expected)
        self.seconds = expected * math.exp(_PACE_RATE * error)


class FixedEstimate(Estimate):
    def observe(self, seconds: float) -> None:
        pass


def attention_share_on_cpu(shape: Shape) -> float:
    """The work of attending to one more token, as a share of the work on the weights."""
    sizes = sum(cache.layers * sum(cache.head_sizes) for cache in shape.caches if not cache.window)
    return _ATTENTION_PRICE * shape.heads * sizes / (shape.billions * 1e9)


def _band_number(depth: int) -> int:
    return (depth // _FIRST_BAND).bit_length()


def _band_start(number: int) -> int:
    return _FIRST_BAND << (number - 1) if number else 0


def _log_error(observed: float, expected: float) -> float:
    return max(-_MAX_ERROR, min(_MAX_ERROR, math.log(observed / expected)))


def _scale(band: _Band, factor: float) -> None:
    for rows in band.seconds:
        band.seconds[rows] *= factor
