"""What drafting may gain, from published batch costs and assumed rates of acceptance."""

import functools

import numpy as np

from localspec.drafters.spec import DraftCost
from localspec.plan.speed.plain import Range
from localspec.plan.speed.published import CurveKind, Family, published

# Acceptance is assumed for a draft model on prose and on code, and for lookup in copied text.
_MODEL_ACCEPTANCE = Range(0.55, 0.8)
_FOREIGN_ACCEPTANCE = Range(0.35, 0.6)  # for a model of another family
_LOOKUP_ACCEPTANCE = 0.85
_COPIED_SHARE = 0.5  # of a reply, at best, as when code is edited
_MAX_ROWS = 8

_Curves = tuple[tuple[float, ...], ...]


def expected_gain(
    family: Family,
    kind: CurveKind,
    *,
    lookup: bool,
    draft_cost: DraftCost | None,
    snapshots: int | None = None,
    is_foreign: bool = False,
) -> Range:
    """Return the gain on the hardest text and the steepest curve, and that on the easiest.

    `snapshots` is given for a target with recurrent state.
    """

    def gains(curves: _Curves, acceptance: float, cost: DraftCost) -> list[float]:
        return [_best_gain(curve, acceptance, cost, snapshots) for curve in curves]

    curves = _curves(family, kind)
    # Metal's curves predate its few-row kernels, so they may bound the gain only from below.
    hopeful = curves + _curves("gpu", kind) if family == "apple" else curves
    low = high = 1.0
    if draft_cost is not None:
        acceptance = _FOREIGN_ACCEPTANCE if is_foreign else _MODEL_ACCEPTANCE
        low = min(gains(curves, acceptance.low, draft_cost))
        high = max(gains(hopeful, acceptance.high, draft_cost))
    if lookup:
        copying = max(high, *gains(hopeful, _LOOKUP_ACCEPTANCE, DraftCost(0)))
        high = 1 / (_COPIED_SHARE / copying + (1 - _COPIED_SHARE) / high)
    return Range(low, high)


@functools.cache
def _best_gain(
    curve: tuple[float, ...], acceptance: float, draft_cost: DraftCost, snapshots: int | None
) -> float:
    best = 1.0
    for proposals, cost in enumerate(curve[1:], 1):
        if snapshots is not None and proposals > snapshots:  # A miss adds rows to the next batch.
            cost += (1 - acceptance**proposals) * (cost - 1)
        cost += draft_cost.each_draft + proposals * draft_cost.each_token
        best = max(best, (1 - acceptance ** (proposals + 1)) / (1 - acceptance) / cost)
    return best


@functools.cache
def _curves(family: Family, kind: CurveKind) -> _Curves:
    of_family = [curve for curve in published().curves if curve.family == family]
    chosen = [curve for curve in of_family if curve.kind == kind]
    return tuple(
        tuple(np.interp(range(1, _MAX_ROWS + 1), curve.rows, curve.costs).tolist())
        for curve in chosen or [curve for curve in of_family if curve.kind == "dense"]
    )
