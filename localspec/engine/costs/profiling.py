"""The brief first measurement of a model's step costs."""

import random
import statistics
import time
from collections.abc import Callable

from localspec.engine.costs.cost_model import CostModel
from localspec.engine.decoder import Clock, Decoder

# The most useful sizes come first, because a slow machine does not get to the end.
TARGET_SIZES = (1, 2, 3, 4, 8, 16, 6, 12, 5, 7, 32, 24)
DRAFTER_SIZES = (1, 2, 3, 4, 8, 32)

_ROUNDS = 5  # The median of five survives two stalls.
_ROUND_SECONDS, _TOTAL_SECONDS = 1.0, 7.0  # The user is waiting for the first reply.
_ALWAYS_MEASURED = 4  # A policy needs the batches of up to so many rows, however slow they are.
# CUDA reuses a graph from the third equal call in a row, so quick steps are repeated.
_REPEATS, _REPEAT_SECONDS = 3, 0.04


def measure_costs(
    decoder: Decoder,
    *,
    as_drafter: bool,
    advance: Callable[[float], None],
    clock: Clock = time.perf_counter,
) -> CostModel:
    """Time batches on top of what the cache holds.

    Each is compared with the quicker of the plain steps on either side of it. A stall, or a change
    of speed, then cannot make batches look cheap.
    """
    sizes = DRAFTER_SIZES if as_drafter else TARGET_SIZES
    ratios: dict[int, list[float]] = {rows: [] for rows in sizes if 1 < rows <= decoder.max_outputs}
    decoder.rewind(min(len(decoder.tokens), decoder.capacity - max(ratios, default=1)))
    _time_step(decoder, 1, 1, clock)  # The first call pages the weights in.
    started = clock()
    plain = [_time_step(decoder, 1, 1, clock)]
    for round_number in range(_ROUNDS):
        for index, rows in enumerate(list(ratios)):
            elapsed = clock() - started
            in_batches = elapsed - sum(plain[1:])
            if round_number == 0 and rows > _ALWAYS_MEASURED and in_batches > _ROUND_SECONDS:
                del ratios[rows]
                continue
            seconds = _time_step(decoder, rows, 1 if as_drafter else rows, clock)
            plain.append(_time_step(decoder, 1, 1, clock))
            ratios[rows].append(seconds / min(plain[-2:]))
            done = (round_number + index / len(ratios)) / _ROUNDS
            advance(min(1.0, max(done, elapsed / _TOTAL_SECONDS)))
        if (clock() - started) * (round_number + 2) / (round_number + 1) > _TOTAL_SECONDS:
            break
    # Of an even number, the lower: a size that is thought too dear is never tried again.
    usual = statistics.median_low(plain)
    costs = {rows: usual * statistics.median_low(each) for rows, each in ratios.items()}
    return CostModel.measured({1: usual} | costs, len(decoder.tokens))


def refresh_costs(costs: CostModel, decoder: Decoder, clock: Clock = time.perf_counter) -> None:
    """Warm the model up, and adjust stored costs to how busy the machine is today."""
    decoder.rewind(min(len(decoder.tokens), decoder.capacity - 1))
    seconds = min(_time_step(decoder, 1, 1, clock) for _ in range(3))
    costs.rescale(seconds, len(decoder.tokens))


def _time_step(decoder: Decoder, rows: int, outputs: int, clock: Clock) -> float:
    # Varied tokens, because equal ones would share the experts of a mixture.
    tokens = random.Random(rows).choices(range(decoder.vocabulary_size), k=rows)
    depth, timings = len(decoder.tokens), list[float]()
    decoder.checkpoint_step()
    while len(timings) < _REPEATS and sum(timings) < _REPEAT_SECONDS:
        started = clock()
        decoder.decode(tokens, outputs)
        timings.append(clock() - started)
        decoder.rewind(depth)
    return max(min(timings), 1e-6)
