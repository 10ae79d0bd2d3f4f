"""One model's plan, beside what else the memory could buy or what would make it fit."""

from dataclasses import replace
from itertools import islice

from localspec.plan.memory.weights import quant_bits
from localspec.plan.planner import Plan, Planner
from localspec.plan.remedies import pinned_by, remedies
from localspec.plan.settings import Wish
from localspec.plan.setup import Setup

_MOST_USEFUL_BITS = 8


def compare(planner: Planner, asked: Setup, wish: Wish, *, may_requant: bool) -> list[Plan]:
    """The first is what was asked. If that does not fit, `chat` would take the second."""
    if planner.fits(asked):
        others = _trade_offs(planner, asked)
    else:
        pinned = pinned_by(wish, may_requant=may_requant)
        others = [*islice(remedies(planner, asked, pinned), 1), *remedies(planner, asked)]
    distinct = {(setup.command, setup.head_kind): setup for setup in (asked, *others)}
    return [planner.plan(setup) for setup in distinct.values()]


def _trade_offs(planner: Planner, asked: Setup) -> list[Setup]:
    """With lookup alone: the same quant, the largest in the same memory, the largest that fits."""
    lean, target = asked.with_lookup_alone(), asked.target
    larger = [replace(lean, target=target.in_quant(quant)) for quant in target.larger_quants]
    fitting = [
        setup
        for setup in larger
        if quant_bits(setup.target.quant) <= _MOST_USEFUL_BITS and planner.fits(setup)
    ]
    same_memory = planner.footprint(asked).total
    no_larger = [setup for setup in fitting if planner.footprint(setup).total <= same_memory]
    return [lean, *no_larger[-1:], *fitting[-1:]]
