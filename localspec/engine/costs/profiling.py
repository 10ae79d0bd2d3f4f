"""The brief first measurement of a model's step costs."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from localspec.engine.costs.cost_model import CostModel
from localspec.engine.decoder import Clock, Decoder

# The most useful sizes come first, because a slow machine does not get to the end.
TARGET_SIZES = (1, 2, 3, 4, 8, 16, 6, 12, 5, 7, 32, 24)
DRAFTER_SIZES = (1, 2, 3, 4, 8, 32, 128)  # The last is for its prefill.

_ROUNDS = 5  # The median of five survives two stalls.
_ROUND_SECONDS, _TOTAL_SECONDS = 1.0, 7.0  # The user is waiting for the first reply.
_ALWAYS_MEASURED = 4  # A policy needs the batches of up to so many rows, however slow they are.
# llama.cpp builds a graph in the first batch of a shape, and CUDA captures it in the second.
_RESHAPED_BATCHES = 2
_REPEAT_SECONDS = 0.04  # Steps are repeated until their shape is steady, if that is this quick.
_REFRESHING_STEPS = 4  # Always as many, since they stay in a cache of experts.
_RESHAPE_RUNS, _RESHAPE_SECONDS = 12, 1.0
_SLOWEST_RESHAPED = 0.1  # Beside a longer step, building a graph is lost in the noise.


def measure_costs(
    decoder: Decoder,
    *,
    as_drafter: bool,
    advance: Callable[[float], None],
    clock: Clock = time.perf_counter,
    on_gpu: bool = False,
) -> CostModel:
    """Time batches on top of what the cache holds.

    Each is compared with the quicker of the plain steps on either side of it. A stall, or a change
    of speed, then cannot make batches look cheap.
    """
    sizes = DRAFTER_SIZES if as_drafter else TARGET_SIZES
    most = decoder.max_batch if as_drafter else decoder.max_outputs
    ratios: dict[int, list[float]] = {rows: [] for rows in sizes if 1 < rows <= most}
    decoder.rewind(min(len(decoder.tokens), decoder.capacity - max(ratios, default=1)))
    for rows in ratios if on_gpu else ():  # Its driver compiles kernels for a size when first met.
        next(_timings(decoder, rows, 1 if as_drafter else rows, clock))
        advance(0)
    _time_step(decoder, 1, 1, clock)  # The first call pages the weights in.
    started = clock()
    reshape = _measure_reshape(decoder, clock)
    plain = [_time_step(decoder, 1, 1, clock, reshape)]
    first_round = clock()
    for round_number in range(_ROUNDS):
        for index, rows in enumerate(list(ratios)):
            elapsed = clock() - started
            in_batches = clock() - first_round - sum(plain[1:])
            if round_number == 0 and rows > _ALWAYS_MEASURED and in_batches > _ROUND_SECONDS:
                del ratios[rows]
                continue
            seconds = _time_step(decoder, rows, 1 if as_drafter else rows, clock, reshape)
            plain.append(_time_step(decoder, 1, 1, clock, reshape))
            ratios[rows].append(seconds / min(plain[-2:]))
            done = (round_number + index / len(ratios)) / _ROUNDS
            advance(min(1.0, max(done, elapsed / _TOTAL_SECONDS)))
        if (clock() - started) * (round_number + 2) / (round_number + 1) > _TOTAL_SECONDS:
            break
    # Of an even number, the lower: a size that is thought too dear is never tried again.
    usual = statistics.median_low(plain)
    table = {rows: usual * statistics.median_low(each) for rows, each in ratios.items()}
    return CostModel.measured({1: usual} | table, len(decoder.tokens), reshape)


def refresh_costs(costs: CostModel, decoder: Decoder, clock: Clock = time.perf_counter) -> None:
    """Warm the model up, and adjust stored costs to how busy the machine is today."""
    decoder.rewind(min(len(decoder.tokens), decoder.capacity - 2))
    seconds = min(islice(_timings(decoder, 1, 1, clock), _REFRESHING_STEPS))
    costs.rescale(max(seconds, 1e-6), len(decoder.tokens))
    if costs.reshape is None:
        costs.reshape = _measure_reshape(decoder, clock)


def _measure_reshape(decoder: Decoder, clock: Clock) -> tuple[float, ...]:
    """Change between one row and two, and compare the first batches of each with a later one."""
    started, extras = clock(), list[list[float]]()
    if decoder.max_outputs < 2 or _time_step(decoder, 1, 1, clock) > _SLOWEST_RESHAPED:
        return ()
    while len(extras) < _RESHAPE_RUNS and clock() - started < _RESHAPE_SECONDS:
        for rows in (2, 1):
            *first, steady = islice(_timings(decoder, rows, rows, clock), _RESHAPED_BATCHES + 1)
            extras.append([seconds - steady for seconds in first])
    # A low quantile leaves only what nearly every run shows, so noise does not count as a cost.
    return tuple(max(0.0, sorted(each)[len(each) // 4]) for each in zip(*extras, strict=True))


def _time_step(
    decoder: Decoder, rows: int, outputs: int, clock: Clock, reshape: Sequence[float] = ()
) -> float:
    """Return the time of a batch whose shape is steady, after one of another shape."""
    spent, least = 0.0, math.inf
    extras = [*reshape, *[0.0] * (1 + _RESHAPED_BATCHES - len(reshape))]
    for extra, seconds in zip(extras, _timings(decoder, rows, outputs, clock), strict=False):
        spent += seconds
        least = min(least, seconds)
        if spent >= _REPEAT_SECONDS:
            return min(least, max(seconds - extra, seconds / 2))
    return max(least, 1e-6)


def _timings(decoder: Decoder, rows: int, outputs: int, clock: Clock) -> Iterator[float]:
    # Varied tokens, because equal ones would share the experts of a mixture.
    tokens = random.Random(rows).choices(range(decoder.vocabulary_size), k=rows)
    depth = len(decoder.tokens)
    decoder.checkpoint_step()
    while True:
        started = clock()
        decoder.decode(tokens, outputs)
        decoder.wait()
        seconds = clock() - started
        decoder.rewind(depth)
        yield seconds
