"""What drafting may gain, from published batch costs and assumed rates of acceptance."""

import functools

import numpy as np

from localspec.plan.speed.plain import Range
from localspec.plan.speed.published import CurveKind, Family, published

# The chance of each guess: a draft model's on prose and on code, and lookup's in copied text.
_MODEL_ACCEPTANCE = Range(0.55, 0.8)
_LOOKUP_ACCEPTANCE = 0.85
_COPIED_SHARE = 0.5  # of a reply, at best, as when code is edited
_MAX_ROWS = 8


def expected_gain(
    family: Family, kind: CurveKind, *, lookup: bool, draft_cost: float | None
) -> Range:
    """Over plain decoding: on the hardest text and the steepest curve, and on the easiest.

    `draft_cost` is the time of a draft model's step over that of the target's.
    """
    curves = _curves(family, kind)
    # Metal's curves predate its few-row kernels, so they may bound the gain only from below.
    hopeful = curves + _curves("gpu", kind) if family == "apple" else curves
    low = high = 1.0
    if draft_cost is not None:
        low = min(_best_gain(curve, _MODEL_ACCEPTANCE.low, draft_cost) for curve in curves)
        high = max(_best_gain(curve, _MODEL_ACCEPTANCE.high, draft_cost) for curve in hopeful)
    if lookup:
        copying = max(high, *(_best_gain(curve, _LOOKUP_ACCEPTANCE, 0) for curve in hopeful))
        high = 1 / (_COPIED_SHARE / copying + (1 - _COPIED_SHARE) / high)
    return Range(low, high)


def _best_gain(curve: tuple[float, ...], acceptance: float, draft_cost: float) -> float:
    """The scheduler picks the length, which may be none."""
    return max(
        (1 - acceptance ** (guesses + 1)) / (1 - acceptance) / (cost + guesses * draft_cost)
        for guesses, cost in enumerate(curve)
    )


@functools.cache
def _curves(family: Family, kind: CurveKind) -> tuple[tuple[float, ...], ...]:
    """Each with the cost of 1, 2, 3... rows."""
    of_family = [curve for curve in published().curves if curve.family == family]
    chosen = [curve for curve in of_family if curve.kind == kind]
    return tuple(
        tuple(np.interp(range(1, _MAX_ROWS + 1), curve.rows, curve.costs).tolist())
        for curve in chosen or [curve for curve in of_family if curve.kind == "dense"]
    )
