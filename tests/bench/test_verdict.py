"""What is concluded from replies on scripted clocks, whose true speeds are known."""

import math
import random
from collections import Counter

import pytest

from localspec.measure.comparison import compare, student_t
from localspec.measure.measurements import CaseResult
from localspec.measure.methods import MethodInfo
from localspec.measure.results import measure
from localspec.measure.verdict import verdict
from testkit.timed_replies import reply

FLAGS = {"auto": ("small", "lookup")}
TRIALS = 200


def steady(chance):
    return lambda: chance.lognormvariate(0, 0.02)


def busy(chance):
    """Other programs slow whole replies, which no stretch within one reveals."""
    return lambda: chance.lognormvariate(0, 0.2)


def stalling(chance):
    return lambda: chance.lognormvariate(0, 0.03) * chance.choices((1, 2, 8), (90, 7, 3))[0]


def drifting(chance):
    """The machine heats up and cools down."""
    level = [0.0]

    def slowdown():
        level[0] = 0.9 * level[0] + chance.gauss(0, 0.08)
        return math.exp(level[0])

    return slowdown


def run(speedups, slowdown=lambda: 1, *, prompts=9, rounds=1, first=(), idle=(), clients=1):
    """The methods take turns in rotating order, as in a real run. A speed-up may vary by prompt."""
    cases, order = [], ["none", *speedups]
    for round_number in range(rounds):
        for group in range(prompts):
            order, replies = [order[-1], *order[:-1]], {}
            for name in order:
                speedup, slow = speedups.get(name, 1), slowdown()
                seconds = slow / (speedup[group] if isinstance(speedup, list) else speedup)
                drafter = FLAGS.get(name, [name])[-1]
                drafts = name != "none" and name not in idle
                steps = [(3, 3, seconds)] * 2 if drafts else [(0, 0, seconds / 4)] * 8
                wait, pauses = dict(first).get(name, 0.1) * slow, {name: "it is too slow"}
                replies[name] = reply(
                    steps, drafter=drafter, first=wait, prefill=0.5, pauses=pauses
                )
            category = f"{clients} clients" if clients > 1 else f"kind {group % 9}"
            together = (clients, group) if clients > 1 else ()
            cases += [
                CaseResult(category, group * clients + at + 1, 1, round_number, replies, *together)
                for at in range(clients)
            ]
    return cases


def judge(cases):
    methods = {}
    for name in sorted(cases[0].replies, key=lambda name: name == "auto"):
        drafters = () if name == "none" else FLAGS.get(name, (name,))
        methods[name] = MethodInfo(name, ("--draft", name), drafters)
    levels = {case.concurrency for case in cases}
    comparisons = (len(methods) - 1) * len(levels)
    overall = [measure(each, "all", cases, comparisons) for each in methods.values()]
    by_level = []
    for level in levels - {1}:
        own = [case for case in cases if case.concurrency == level]
        by_level += [measure(it, f"{level} clients", own, comparisons) for it in methods.values()]
    return verdict(methods, cases, overall, by_level)


def outcomes(speedup, clock, **options):
    """An undecided single round is followed by a second, as it is by default."""
    counts = Counter()
    for chance in map(random.Random, range(TRIALS)):
        speedups = dict.fromkeys(("lookup", "small", "large", "auto"), speedup)
        cases = run(speedups, clock(chance), **{"rounds": 2} | options)
        stages = [cases] if "rounds" in options else [cases[: len(cases) // 2], cases]
        found = (judge(each).outcome for each in stages)
        counts[next((it for it in found if it != "too few samples"), "too few samples")] += 1
    return counts


WORKLOADS = [{}, {"prompts": 1, "rounds": 5}, {"prompts": 3, "rounds": 3, "clients": 4}]


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
@pytest.mark.parametrize("clock", [steady, busy, stalling, drifting])
def test_without_a_true_gain_under_one_verdict_in_twenty_says_that_it_pays(clock, workload):
    assert outcomes(1.0, clock, **workload)["pays"] < 0.05 * TRIALS


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
@pytest.mark.parametrize("clock", [steady, busy, stalling, drifting])
def test_a_true_gain_is_never_said_not_to_pay(clock, workload):
    for chance in map(random.Random, range(TRIALS)):  # With no other method to come to its aid
        cases = run({"small": 1.3}, clock(chance), **workload)
        assert judge(cases).outcome != "does not pay"


def test_a_prompt_that_stalls_in_every_round_does_not_hide_a_gain():
    cases = run({"small": [0.16, 1.3, 1.3, 1.3]}, prompts=4, rounds=2)
    assert judge(cases).outcome == "too few samples"


def test_a_steady_clock_decides():
    assert outcomes(1.3, steady)["pays"] == outcomes(0.8, steady)["does not pay"] == TRIALS
    assert outcomes(1.0, steady)["does not pay"] > 0.8 * TRIALS


@pytest.mark.parametrize("rounds", [1, 3])
def test_the_interval_holds_the_true_speedup_about_as_often_as_it_says(rounds):
    runs = (run({"d": 1.3}, busy(random.Random(seed)), rounds=rounds) for seed in range(400))
    intervals = [compare(cases, "d", "none").interval for cases in runs]
    assert 0.93 < sum(low < 1.3 < high for low, high in intervals) / len(intervals) < 0.99


def test_students_quantiles():
    found = [student_t(0.025, freedom) for freedom in (4, 9, math.inf)]
    assert found == pytest.approx([2.776, 2.262, 1.960], rel=0.01)


def test_a_second_round_tells_noise_from_the_differences_between_prompts():
    speedups = {"lookup": [2.4] + [1.0] * 8}
    one, two = (judge(run(speedups, steady(random.Random(0)), rounds=n)) for n in (1, 2))
    assert (one.outcome, two.outcome) == ("too few samples", "pays")
    assert "lookup writes at 1.1" in one.text and "--repeat 3" in one.text
    assert "not pay" not in one.text and "do not use" not in one.text


def test_three_prompts_in_one_round_decide_nothing():
    found = judge(run({"small": 2}, prompts=3))
    assert found.outcome == "too few samples" and "2.00× the plain" in found.text


def test_the_default_is_kept_unless_another_method_clearly_leads():
    assert judge(run({"small": 1.53, "auto": 1.5})).text.endswith("so keep the default.")
    assert judge(run({"small": 1.8, "auto": 1.5})).text.endswith("so use --draft small.")


def test_a_draft_that_does_not_pay_is_named_unless_the_advice_uses_it():
    text = judge(run({"small": 1.0, "large": 0.9, "auto": 1.3})).text
    assert "auto writes at 1.30× (1.30–1.30)" in text
    assert text.endswith("so keep the default, and do not use the draft large.")
    text = judge(run({"large": 0.8})).text
    assert text.startswith("Speculation does not pay here") and text.endswith("the draft large.")


def test_faster_writing_that_makes_the_request_slower_is_called_that():
    found = judge(run({"large": 1.2}, first={"large": 2}))
    assert found.outcome == "does not pay" and "before the first token" in found.text


def test_an_idle_draft_is_explained_and_not_advised_against():
    text = judge(run({"lookup": 1.0, "large": 1.0}, idle=["large"])).text
    assert text.startswith("Speculation does not pay here with lookup:")
    assert "The draft large stayed idle, because it is too slow. --draft-tokens 3" in text
    assert "do not use" not in text
    assert judge(run({"large": 1.2}, idle=["large"])).outcome == "idle"


def test_the_verdict_says_at_which_loads_it_pays():
    loads = {2: (2.0, 5), 4: (1.0, 5), 8: (1.5, 2)}
    cases = [
        case
        for clients, (speedup, groups) in loads.items()
        for case in run({"auto": speedup}, prompts=groups, clients=clients)
    ]
    assert judge(cases).text.startswith(
        "Speculation pays here with 2 clients, at 2.00× (2.00–2.00). It gains nothing with 4 "
        "clients. There are too few samples to tell with 8 clients."
    )
