"""What a step costs, by rows in the batch and by depth in the context."""

import math
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

import msgspec
from msgspec import Meta

_FIRST_BAND = 512  # Attention adds little below this depth. Each later band is twice as deep.
_MAX_ERROR = math.log(1.4)  # One stalled step must not move an estimate far.
_DRIFT_RATE = 0.2  # The table follows a change in the machine's speed within about five steps.
_SHORTEST = 1e-5  # An estimate moves by ratios, so it must stay above zero seconds.
_MAX_COMPARISONS = 50  # A ratio never grows more rigid than this, so it can still be corrected.
_TRUSTED_AFTER = 6  # Profiling counts for so many comparisons, one more than its rounds.

Reshape = tuple[float, ...] | None
_Rows = Annotated[int, Meta(ge=1, le=2**16)]
_Seconds = Annotated[float, Meta(gt=1e-9, lt=1e6)]
_StoredBand = list[tuple[_Rows, _Seconds, Annotated[int, Meta(ge=0)]]]  # with its comparisons
_StoredReshape = Annotated[tuple[Annotated[float, Meta(ge=0, lt=1e6)], ...], Meta(max_length=8)]
_RESHAPE_KEY = "reshape"
_Stored = Annotated[dict[Annotated[int, Meta(ge=0, le=23)], _StoredBand], Meta(min_length=1)]


class BatchShape(NamedTuple):
    """llama.cpp also counts a batch's sequences, but the runtime holds their number steady."""

    rows: int
    replayed: int = 0
    """So many of the rows get no logits."""


NO_SHAPE = BatchShape(0)  # as after a prefill


class Timing(NamedTuple):
    """This describes one step, for all of the sequences in its batch together."""

    rows: int
    depth: int
    target_seconds: float
    step_seconds: float
    """This includes drafting and sampling."""
    checkpoint_seconds: float | None
    num_seqs: int = 1
    replayed: int = 0

    @property
    def counted_rows(self) -> int:
        """A shared batch's cost model counts the first rows of all its sequences as one row."""
        return self.rows - self.num_seqs + 1


@dataclass
class _Band:
    seconds: dict[int, float]
    comparisons: dict[int, int]
    borrowed: bool = False
    """It was copied from another depth, and no step has corrected it yet."""


class CostModel:
    """It holds seconds by batch size for each band of depth, and every step corrects them.

    A machine's speed drifts with heat and load, while a policy depends on the ratios between sizes.
    So a step on its own moves the whole table, and only two neighbouring steps of different sizes,
    taken at the same speed, move a ratio.

    The table is for a batch of the same shape as those before it, whose graph llama.cpp reuses.
    """

    def __init__(self, bands: dict[int, _Band], reshape: Reshape = None) -> None:
        self._bands = bands
        self.attention_share = 0.0
        """At a depth that is not measured, each token is assumed to add this share of a step."""
        self.reshape = reshape
        """The first batches of a new shape take so many seconds more. None is not measured yet."""
        self.held, self._repeats = NO_SHAPE, 0
        self._previous: tuple[_Band, int, float] | None = None

    @classmethod
    def measured(
        cls, seconds_by_rows: Mapping[int, float], depth: int = 0, reshape: Reshape = None
    ) -> Self:
        seconds = dict(sorted(seconds_by_rows.items()))
        band = _Band(seconds, dict.fromkeys(seconds, _TRUSTED_AFTER))
        return cls({_band_number(depth): band}, reshape)

    @classmethod
    def assumed(cls, seconds_by_rows: Mapping[int, float], depth: int, reshape: Reshape) -> Self:
        """Start from ratios that were not measured, which the first steps will correct."""
        seconds = dict(sorted(seconds_by_rows.items()))
        band = _Band(seconds, dict.fromkeys(seconds, 0), borrowed=True)
        return cls({_band_number(depth): band}, reshape)

    def table(self, depth: int) -> Mapping[int, float]:
        """Return the seconds for each measured batch size, from one row upwards."""
        return self._band(depth).seconds

    def seconds(self, rows: int, depth: int) -> float:
        """Interpolate between the measured sizes. Beyond them, the time grows in proportion."""
        table = self._band(depth).seconds
        if rows in table:
            return table[rows]
        sizes = list(table)
        if (place := bisect(sizes, rows)) == len(sizes):
            return table[sizes[-1]] * rows / sizes[-1]
        if not place:
            return table[sizes[0]]
        low, high = sizes[place - 1 : place + 1]
        return table[low] + (table[high] - table[low]) * (rows - low) / (high - low)

    def curve(self, sizes: Sequence[int], depth: int) -> list[float]:
        return [self.seconds(rows, depth) for rows in sizes]

    @property
    def reshape_seconds(self) -> float:
        return sum(self.reshape or ())

    def plain_beside(self, rows: int, depth: int, seconds: float, replayed: int = 0) -> float:
        """Return a plain step's time on a machine on which the next batch takes `seconds`."""
        expected = self.seconds(rows, depth) + self._extra(BatchShape(rows, replayed))
        return seconds * self.seconds(1, depth) / expected

    def knows_plain_cost(self, depth: int) -> bool:
        return self._band(depth).comparisons[1] >= _TRUSTED_AFTER

    def observe(self, rows: int, depth: int, seconds: float, replayed: int = 0) -> None:
        band, previous, self._previous = self._band(depth), self._previous, None
        extra = self._hold(BatchShape(rows, replayed))
        if rows not in band.seconds or seconds <= 0:
            return
        seconds *= band.seconds[rows] / (band.seconds[rows] + extra)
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
        _scale(band, math.exp(_DRIFT_RATE * _log_error(seconds, band.seconds[rows])))

    def rescale(self, plain_seconds: float, depth: int) -> None:
        """Carry stored ratios over to a machine on which one row now takes this long."""
        factor = plain_seconds / self.seconds(1, depth)
        for band in self._bands.values():
            _scale(band, factor)

    def to_json(self) -> dict[str, Any]:
        bands: dict[str, Any] = {
            str(number): [
                (rows, cost, band.comparisons[rows]) for rows, cost in band.seconds.items()
            ]
            for number, band in self._bands.items()
            if not band.borrowed
        }
        return bands if self.reshape is None else bands | {_RESHAPE_KEY: self.reshape}

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        bands, stored = {}, dict(msgspec.convert(stored, dict[str, Any]))
        reshape = msgspec.convert(stored.pop(_RESHAPE_KEY, None), _StoredReshape | None)
        for number, entries in msgspec.convert(stored, _Stored, str_keys=True).items():
            seconds = {rows: cost for rows, cost, _ in sorted(entries)}
            if 1 not in seconds:
                raise ValueError("A band lacks the cost of a plain step.")
            bands[number] = _Band(seconds, {rows: count for rows, _, count in entries})
        return cls(bands, reshape)

    def _extra(self, shape: BatchShape) -> float:
        """Return what the next batch takes beyond the table, if it has this shape."""
        repeats = self._repeats_of(shape)
        return self.reshape[repeats] if self.reshape and repeats < len(self.reshape) else 0.0

    def _hold(self, shape: BatchShape) -> float:
        extra = self._extra(shape)
        self.held, self._repeats = shape, self._repeats_of(shape)
        return extra

    def _repeats_of(self, shape: BatchShape) -> int:
        return self._repeats + 1 if shape == self.held else 0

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


class FixedCostModel(CostModel):
    def knows_plain_cost(self, depth: int) -> bool:
        return True

    def observe(self, rows: int, depth: int, seconds: float, replayed: int = 0) -> None:
        self._hold(BatchShape(rows, replayed))


@dataclass
class RunningCost:
    seconds: float = 0.0

    def observe(self, seconds: float) -> None:
        expected = max(self.seconds, _SHORTEST)
        error = _log_error(max(seconds, _SHORTEST), expected)
        self.seconds = expected * math.exp(_DRIFT_RATE * error)


class FixedCost(RunningCost):
    def observe(self, seconds: float) -> None:
        pass


def _band_number(depth: int) -> int:
    return (depth // _FIRST_BAND).bit_length()


def _band_start(number: int) -> int:
    return _FIRST_BAND << (number - 1) if number else 0


def _log_error(observed: float, expected: float) -> float:
    return max(-_MAX_ERROR, min(_MAX_ERROR, math.log(observed / expected)))


def _scale(band: _Band, factor: float) -> None:
    for rows in band.seconds:
        band.seconds[rows] *= factor
