"""The figures and the verdict, from replies on a scripted clock."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from localspec.bench.measurements import CaseResult, Difference, MethodResult
from localspec.bench.methods import PLAIN, Method
from localspec.bench.results import measure, overall
from localspec.bench.verdict import verdict
from localspec.drafters.request import DraftPlan, DraftRequest
from localspec.engine.events import Statistics, Step


def reply(steps, tokens=None):
    """`steps` are (proposals, accepted, seconds), after a first token that takes a second."""
    events, elapsed, statistics = [], 0.0, Statistics()
    for proposals, accepted, seconds in [(0, 0, 1.0), *steps]:
        elapsed += seconds
        events.append(
            Step((), accepted + 1, ("d",) * proposals, (), ("d",) * accepted, elapsed, 1, 0)
        )
        statistics.add(events[-1])
    tokens = tokens or tuple(range(statistics.tokens))
    margins = tuple(position / 100 for position in range(len(events)))
    return MethodResult(tokens, "", statistics, tuple(events), 2.0, margins)


def case(drafted, category="code", prompt=1):
    plain = reply([(0, 0, 0.1)] * (len(drafted.tokens) - 1))
    return CaseResult(category, prompt, 1, 0, {"none": plain, "d": drafted})


def test_figures_follow_their_definitions():
    result = measure("d", "code", [case(reply([(3, 3, 0.2), (3, 1, 0.1), (1, 0, 0.05)] * 10))], 7)
    assert result.tokens_per_second == pytest.approx(20)
    assert result.speedup == pytest.approx(2)
    assert result.spread == pytest.approx(0, abs=1e-9)
    assert result.acceptance_rate == pytest.approx(4 / 7)
    assert result.acceptance_by_position == pytest.approx((2 / 3, 1 / 2, 1 / 2))
    assert result.tokens_per_step == pytest.approx(71 / 31)
    assert (result.time_to_first_token, result.seconds) == pytest.approx((3, 6.5))
    assert result.request_speedup == pytest.approx(10 / 6.5)
    assert (result.prompts, result.identical, result.differences) == (1, 1, ())


def test_an_uneven_speedup_has_a_spread():
    result = measure("d", "code", [case(reply([(3, 3, 0.1)] * 4 + [(0, 0, 0.1)] * 16))], 0)
    assert result.speedup == pytest.approx(1.6)
    assert result.spread == pytest.approx(1.6 * 0.693, rel=0.01)  # half of log 4


def test_a_prompt_is_identical_only_if_it_was_in_every_round():
    same, other = reply([(1, 1, 0.1)] * 2), reply([(1, 1, 0.1)] * 2, (0, 1, 2, 9, 4))
    result = measure(
        "d",
        "code",
        [case(same), case(other), case(other), case(same, prompt=2)],
        0,
    )
    assert (result.prompts, result.identical) == (2, 1)
    assert result.differences == (Difference(prompt=1, turn=1, position=3, margin=0.03),)


def test_each_category_counts_alike_and_one_without_a_rate_not_at_all():
    cases = [
        case(reply([(3, 3, 0.1)] * 50), "long"),
        case(reply([(0, 0, 0.1)] * 3), "short"),
        case(reply([]), "one token"),
    ]
    results = [measure("d", each.category, [each], 0) for each in cases]
    assert (results[2].tokens_per_second, results[2].speedup) == (None, None)
    assert overall(results, cases).speedup == pytest.approx(2)


SMALL, LARGE = (SimpleNamespace(info=SimpleNamespace(reference=n)) for n in ("small", "large"))
METHODS = [
    PLAIN,
    Method("lookup", DraftPlan.of(lookup=True)),
    Method("small", DraftPlan.of(SMALL)),
    Method("large", DraftPlan.of(LARGE)),
    Method("auto", DraftPlan(DraftRequest(), (SMALL,), lookup=True)),
]


def say(spread=0.03, request=None, **speedups):
    base = measure("d", "code", [case(reply([(0, 0, 0.1)]))], 0)
    results = [
        replace(base, method=name, speedup=value, spread=spread, request_speedup=request or value)
        for name, value in {"none": 1.0, **speedups}.items()
    ]
    return verdict(METHODS, results, results)


def test_the_default_is_kept_unless_another_method_clearly_leads():
    assert say(lookup=1.1, small=1.53, auto=1.5).endswith("so keep the default.")
    assert say(lookup=1.1, small=1.8, auto=1.5).endswith("so use --draft small.")


def test_a_draft_that_does_not_pay_is_named_unless_the_advice_uses_it():
    sentence = say(small=1.0, large=0.9, auto=1.3)
    assert sentence.endswith("so keep the default, and do not use the draft large.")


@pytest.mark.parametrize(
    "figures", [{"large": 0.8}, {"large": 1.2, "spread": 0.15}, {"large": 1.2, "request": 0.9}]
)
def test_a_loss_a_lead_within_the_noise_and_a_slower_request_do_not_pay(figures):
    sentence = say(**figures)
    assert sentence.startswith("Speculation does not pay here")
    assert sentence.endswith("so do not use the draft large.")


@pytest.mark.parametrize(
    ("seconds", "said"),
    [
        (
            (0.1, 0.16, 0.2),
            "1 client (2.00×, d), 2 clients (1.25×, d), and stops paying at 4 clients.",
        ),
        ((0.1, 0.1, 0.1), "4 clients (2.00×, d)."),
        ((0.25, 0.2, 0.25), "(1.00× with the prompt) with 2 clients."),
    ],
)
def test_the_verdict_says_at_what_load_speculation_stops_paying(seconds, said):
    results = []
    for (level, category), each in zip(
        {1: "1 client", 2: "2 clients", 4: "4 clients"}.items(), seconds, strict=True
    ):
        concurrent = replace(case(reply([(1, 1, each)] * 20), category), concurrency=level)
        results.append(measure("d", category, [concurrent], 0))
    assert verdict([], [], results).endswith(said)
