"""The advice of `fit` without a MODEL."""

from dataclasses import replace

import pytest

from localspec.config import Placement
from localspec.models.gguf.weights import active_billions, quant_bits
from localspec.plan.fit.comparison import compare
from localspec.plan.fit.ranking import Goal, Tier, best_of_each_family, rank
from localspec.plan.speed.measured import MeasuredSpeeds
from localspec.reporting import GIB, Reporter
from testkit.plans import cpu_with, machine, parse_flags, plan_for

CARDS = [machine(gib) for gib in (8, 12, 16, 24, 32)]
MACS = [machine(unified=gib) for gib in (16, 32, 64)]


def names(ranking):
    return [ranked.entry.name for ranked in ranking]


@pytest.mark.parametrize(
    ("on", "share"),
    [
        *((on, 0.95) for on in (*CARDS, *MACS, machine(24, 24), machine(12, ram=32))),
        *((machine(ram=gib), 0.75) for gib in (8, 16, 64)),
    ],
)
def test_the_first_plan_has_four_bits_a_long_context_and_headroom(on, share):
    ranking = rank(*parse_flags(), on)
    first = ranking[0].estimate
    assert quant_bits(first.plan.target.quant) in (4, 5) and first.plan.target.shape.billions > 4
    assert first.plan.config.ctx == 32768 <= first.max_context
    assert first.footprint.ram <= max(0.75 * (on.ram or 0), first.footprint.projector)
    assert len(set(names(ranking))) == len(ranking) >= 8
    for estimate in (ranked.estimate for ranked in ranking):
        assert estimate.fits and estimate.footprint.total <= share * on.budget
        assert quant_bits(estimate.plan.target.quant) >= 4


def test_fewer_or_more_bits_come_only_when_asked_for():
    def bits(goal):
        ranking = rank(*parse_flags(), machine(16), goal)
        return {quant_bits(ranked.estimate.plan.target.quant) for ranked in ranking}

    assert min(bits(Goal(min_bits=3))) == 3 and min(bits(Goal(min_bits=6))) == 6


@pytest.mark.parametrize("on", [machine(8), machine(24), machine(unified=32), machine(12, 12)])
def test_fit_with_a_rows_model_and_flags_gives_that_row(on):
    for ranked in best_of_each_family(rank(*parse_flags(), on)):
        row, config = ranked.estimate, ranked.estimate.plan.config
        drafts = ["lookup"] if ranked.lacks_drafter else []
        flags = {name: getattr(config, name) for name in ("ctx", "kv_type", "cpu_experts")}
        asked = compare(row.plan.target.reference, *parse_flags(*drafts, **flags), on, Reporter())[
            0
        ]
        assert asked.plan.drafters.main == row.plan.drafters.main
        assert (asked.footprint, asked.max_context) == (row.footprint, row.max_context)


def test_fast_models_and_coders_are_near_the_top():
    def best(use):
        return best_of_each_family(rank(*parse_flags(), machine(24), Goal(use)))

    assert {"qwen3.8-27b", "qwen3.6-35b-a3b"} <= set(names(best("chat"))[:5])
    assert "qwen3.6-27b" not in names(best("chat"))
    assert "qwen3-coder-30b-a3b" in names(best("code"))[:5]
    assert all(ranked.entry.tools for ranked in best("agents"))
    assert best("agents")[0].estimate.plan.config.ctx == 65536


def test_experts_go_to_ram_of_an_unknown_size_only_below_the_plans_that_need_none():
    ranking = rank(*parse_flags(), machine(12))
    first = next(ranked for ranked in ranking if ranked.estimate.plan.config.cpu_experts)
    assert first.tier is Tier.NEEDS_RAM and 0 < first.estimate.footprint.ram < 24 * GIB
    assert all(ranked.tier is Tier.SOUND for ranked in ranking[: ranking.index(first)])
    with_ram = rank(*parse_flags(), machine(12, ram=64))
    assert any(ranked.estimate.plan.config.cpu_experts for ranked in with_ram[:3])


def test_slow_replies_change_the_speeds_and_not_the_advice():
    here = replace(cpu_with(32 * GIB), threads=8)
    before, speeds = rank(*parse_flags(), here), MeasuredSpeeds(here)
    for _ in range(3):
        speeds.record(plan_for(here, "qwen3-8b").target, Placement(), 0.5, [], 0.5)
    speeds.save()
    after = rank(*parse_flags(), here)
    assert [it.estimate.plan.command for it in after] == [it.estimate.plan.command for it in before]
    assert after[0].estimate.plain.range.high < before[0].estimate.plain.range.low


def test_a_slow_machine_is_steered_to_few_active_weights():
    def best(device):
        first = rank(*parse_flags(), machine(unified=36, device=device))[0]
        return active_billions(first.entry.shape)

    assert best("M3 Pro") < 15 < best("M4 Max")


def test_a_long_context_leaves_out_models_that_were_not_trained_for_it():
    ranking = rank(*parse_flags(ctx=100_000), machine(80))
    assert {ranked.estimate.plan.config.ctx for ranked in ranking} == {100_000}
