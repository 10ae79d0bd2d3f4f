"""One model's plan, beside what else the memory could buy or what would make it fit."""

from dataclasses import replace
from itertools import islice

from localspec.plan.candidate import find_candidate, quant_is_open
from localspec.plan.hardware.machine import Machine
from localspec.plan.memory.sizer import Sizer
from localspec.plan.memory.weights import quant_bits
from localspec.plan.planner import Plan, Planner
from localspec.plan.remedies import pinned_by, remedies, without_broken_draft
from localspec.plan.settings import Wish
from localspec.plan.setup import Setup, preview_setup, warn_of_short_training
from localspec.reporting import Reporter

_MOST_USEFUL_BITS = 8


def compare(model: str, wish: Wish, machine: Machine, reporter: Reporter) -> list[Plan]:
    """The first is what was asked. If that does not fit, `chat` would take the second."""
    target = find_candidate(model, reporter)
    warn_of_short_training(target.name, target.shape, wish, reporter)
    with Sizer() as sizer:
        planner = Planner(machine, sizer)
        asked = without_broken_draft(planner, preview_setup(target, wish, reporter), reporter)
        if planner.fits(asked):
            others = _trade_offs(planner, asked)
        else:
            pinned = pinned_by(wish, may_requant=quant_is_open(model, target))
            others = [*islice(remedies(planner, asked, pinned), 1), *remedies(planner, asked)]
        distinct = {setup.identity: setup for setup in (asked, *others)}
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
