"""The subset of the vocabulary that a head scores: which tokens, their logits, and its memory."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from localspec.engine.request import Request
from localspec.engine.spec_decode.policy import FixedPolicy
from localspec.models import generated
from localspec.models.generated.targets import wide_shape
from localspec.models.gguf.shape import Cache
from localspec.plan.planner import Planner
from localspec.runtime.library.quantize import quantize
from localspec.runtime.library.tensors import COMPUTE
from localspec.runtime.subset.choice import Follower, Pages
from localspec.selftest.steering import SAMPLING, text_of
from testkit.models.heads import Case, dflash, eagle, errors_by_depth, load, two_turns, watch
from testkit.models.lora import lora_for
from testkit.models.subsets import (
    BASE,
    HEADS,
    PAGE,
    in_subsets,
    mtp_with_a_large_vocabulary,
    planned_and_allocated,
    shrink_subsets,
)
from testkit.pairs import Notices, planned
from testkit.plans import machine, plan_for
from testkit.scripted import together
from testkit.steering import Watching, assert_plain, drafter_of, reply

TOLERANCE = 0.02

# The ids of a vocabulary that is laid out like Qwen's, with a control token last.
# Only Chinese has the first letter, and both it and Japanese have the last.
ENGLISH = range(3000)
CHINESE, RUSSIAN, KANA, HAN = (range(n, n + 300) for n in range(3000, 4200, 300))
PIECES = [f" w{n}" for n in ENGLISH]
PIECES += [*(f"{letter}{n}" for letter in "这яカ中" for n in range(300)), "\t\t"]
PAGES = Pages([*map(str.encode, PIECES), b"<end>"], [len(PIECES)], 500, 1000)


def subset_after(*parts):
    follower, text = Follower(PAGES), []
    for part in parts:
        text += part
        follower.follow(text)
    return None if follower.page is None else [*PAGES.base, *follower.page]


def test_a_subset_holds_the_frequent_tokens_the_controls_and_those_of_the_text():
    rare, tokens = [2999, 2000, CHINESE[7]], len(PIECES)
    subset = subset_after([5, 1400, *rare, 2**30])  # The last is a row of an image.
    assert {*range(1400), tokens - 1, tokens, *rare} <= set(subset)
    assert len(set(subset)) == len(subset) == 1500


def test_a_subset_follows_the_script_of_the_reply():
    prompt = list(range(0, 1400, 7))
    assert {*CHINESE, *HAN, *prompt} <= set(subset_after(prompt, CHINESE[:2]))
    japanese = set(subset_after(prompt, KANA[:2]))
    assert {*KANA, *HAN} <= japanese and japanese.isdisjoint(CHINESE)
    assert set(CHINESE) <= set(subset_after(prompt, [2900, 2901, 2902], CHINESE[:2]))
    later = set(subset_after(prompt, CHINESE[:3], RUSSIAN[:5]))
    assert {*RUSSIAN, *CHINESE[:3]} <= later and CHINESE[3] not in later


def test_a_text_that_no_page_covers_gets_the_whole_layer_for_a_while():
    scattered = random.Random(0).sample(range(1500, 3000), 30)
    assert subset_after(scattered[:10]) and subset_after(scattered) is None
    assert set(scattered) <= set(subset_after(scattered, range(700)))


@pytest.mark.parametrize("seed", range(5))
def test_a_subset_depends_on_the_text_alone(seed):
    chance, text = random.Random(seed), []
    for script in [*chance.choices([ENGLISH, CHINESE, RUSSIAN, KANA], k=12), ENGLISH[:1500]]:
        text += chance.choices([*script, *[1] * 14 * len(script)], k=900)
    follower = Follower(PAGES)
    follower.follow(list(RUSSIAN))  # Another conversation had the slot.
    follower.start(text[:9])
    for end in [*sorted(chance.sample(range(len(text)), 200)), len(text)]:
        follower.follow(text[:end])
    subset = [*PAGES.base, *follower.page]
    assert subset == subset_after(text) and len(set(subset)) == len(subset)
    assert set(text) <= set(subset)


@pytest.mark.parametrize("name", HEADS)
def test_a_subsets_logits_are_those_of_the_whole_layer(tmp_path, monkeypatch, name):
    shrink_subsets(monkeypatch)
    errors = two_turns(in_subsets(HEADS[name](tmp_path)), fit=name == "mtp")
    assert set(errors) == {1, 2, 3} and max(errors.values()) < TOLERANCE


def test_an_adapter_of_the_output_layer_leaves_the_subset_alone(tmp_path, monkeypatch):
    shrink_subsets(monkeypatch)
    case = in_subsets(HEADS["mtp"](tmp_path))
    with load(case, lora=lora_for(case.target, tmp_path / "a.gguf", ("output",))) as pair:
        watcher, prompt = watch(pair), text_of(20)
        assert_plain(pair, prompt, reply(pair, prompt, 4).tokens)
    assert max(errors_by_depth(case, watcher.seen).values()) < TOLERANCE


def test_an_unusual_output_layer_is_scored_whole_with_a_notice(tmp_path, monkeypatch):
    shrink_subsets(monkeypatch)
    monkeypatch.setattr("localspec.runtime.subset.graph._only_scales", lambda _: False)
    case = HEADS["mtp with a scaled layer of its own"](tmp_path)
    with load(case, reporter=(notices := Notices())) as pair:
        watcher = watch(pair)
        reply(pair, text_of(20), 6)
    assert "scores every token" in notices.text
    assert max(errors_by_depth(case, watcher.seen).values()) < TOLERANCE


def test_rows_of_a_quantized_layer_give_the_same_bits(tmp_path, monkeypatch):
    shape = wide_shape(2, Cache(2, 1, 64))
    raw = generated.target("hy_v3", mtp_layers=1, shape=shape).write(tmp_path / "raw.gguf")
    quantize(raw, path := tmp_path / "m.gguf", "Q4_K_M", lambda done: None)

    def first_logits():
        with load(Case(path, "mtp", None)) as pair:
            watcher = watch(pair)
            reply(pair, text_of(30), 3)
        return watcher.seen[0][2]

    whole = first_logits()
    shrink_subsets(monkeypatch)
    is_in = np.isfinite(subset := first_logits())
    assert is_in.sum() == BASE + PAGE and (subset[is_in] == whole[is_in]).all()


@pytest.mark.parametrize("name", ["mtp", "eagle3", "dflash"])
def test_each_slot_has_its_own_subset_or_the_whole_layer(tmp_path, monkeypatch, name):
    shrink_subsets(monkeypatch, tolerated_misses=0.15)
    case, request = in_subsets(HEADS[name](tmp_path)), Request(sampling=SAMPLING, max_tokens=8)
    prompts = [text_of(5), text_of(90, seed=1), text_of(6, seed=2)]
    with load(case, parallel=3) as pair:
        watchers = [Watching(engine.policy._models[0]) for engine in pair.engines]
        for engine, watcher in zip(pair.engines, watchers, strict=True):
            engine.policy = FixedPolicy(3, None, [watcher])
        for turn in (prompts, [prompts[1], prompts[2], prompts[0]]):
            arrivals = [(0, *each, request) for each in zip(pair.engines, turn, strict=True)]
            together(pair.batch_scheduler(pair.engine.policy), arrivals)
    sizes = [{np.isfinite(logits).sum() for *_, logits in each.seen} for each in watchers]
    assert sizes == [{BASE + PAGE, generated.VOCABULARY}] * 2 + [{BASE + PAGE}]
    for watcher in watchers:
        assert max(errors_by_depth(case, watcher.seen).values()) < TOLERANCE


def test_the_whole_layer_is_not_computed_beside_a_subset(tmp_path, monkeypatch):
    shrink_subsets(monkeypatch)
    with load(HEADS["mtp"](tmp_path)) as pair:
        editor, products = drafter_of(pair)._head._context.editor, []
        find = editor._find
        monkeypatch.setattr(editor, "_find", lambda row: products.append(find(row)) or products[-1])
        reply(pair, text_of(20), 5)
        assert not products[-1].nodes[0].flags & COMPUTE
        assert products[-1].base.contents.flags & COMPUTE


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (partial(eagle, scored=100), {}),
        (partial(dflash, version=2), {}),
        (partial(dflash, version="dspark"), {}),
        (HEADS["mtp"], {"parallel": 4}),  # Their pages would outgrow the layer.
    ],
)
def test_some_heads_get_no_subset(tmp_path, monkeypatch, make, flags):
    shrink_subsets(monkeypatch)
    case = make(tmp_path)
    plan = planned(case.target, case.draft, fit=False, **flags)
    assert plan.drafters.specs[0].wiring.layout(plan.layout(plan.target)).subset is None


def test_fit_counts_the_copied_rows_and_the_cheaper_step():
    plan = plan_for(machine(24), "qwen3.5-9b", "mtp", ctx=4096)
    (spec,), layer = plan.drafters.specs, plan.target.weights.output
    whole = replace(spec, wiring=replace(spec.wiring, subset=None))
    totals = [Planner().footprint(plan.with_specs(each)).total for each in (spec, whole)]
    assert totals[0] - totals[1] == pytest.approx(layer * 72 * 1024 / 248_320, rel=0.02)
    costs = [each.cost(plan.target, None).each_token for each in (spec, whole)]
    assert 0.4 < costs[0] / costs[1] < 0.6


def test_the_plan_covers_a_heads_graph_and_tables(tmp_path):
    predicted, allocated = planned_and_allocated(mtp_with_a_large_vocabulary(tmp_path), parallel=2)
    assert 1 <= predicted / allocated <= 1.1
