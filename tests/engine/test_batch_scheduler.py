"""Several replies in one loop: the same tokens as alone, and drafts that suit the load."""

import pytest

from localspec.drafters.kinds.lookup import LookupDrafter
from localspec.engine.batch_scheduler import BatchScheduler
from localspec.engine.request import Request
from localspec.engine.spec_decode.adaptive import AdaptivePolicy
from localspec.engine.spec_decode.drafter_state import DrafterStats
from localspec.engine.spec_decode.policy import FixedPolicy
from localspec.models import generated
from localspec.sampling import Sampling
from localspec.selftest.steering import SAMPLING, text_of
from testkit.pairs import load_pair
from testkit.scripted import (
    CHEAP,
    FLAT,
    GREEDY,
    LINEAR,
    STAIRCASE,
    Clock,
    ErraticDrafter,
    Outcome,
    RecurrentModel,
    ScriptedModel,
    adaptive,
    costs,
    make_engine,
    model_drafter,
    random_script,
    together,
)
from testkit.steering import Spoiling, assert_plain

KNEE = {1: 100, 2: 101, 4: 103, 8: 106, 12: 150, 16: 200, 24: 300, 32: 400}  # as on a GPU


class Slots:
    """Scripted models whose joint batch costs what one batch of all their rows would."""

    def __init__(self, count, script, milliseconds, make_policy, kind=ScriptedModel, **options):
        self.clock, self.costs, self.batches = Clock(), costs(milliseconds), []
        self.models = [kind(script, milliseconds, self.clock, **options) for _ in range(count)]
        for index, model in enumerate(self.models):
            model.index = index
        self.engines = [make_engine(model, make_policy(model)) for model in self.models]
        self.scheduler = BatchScheduler(self.decode, self.models[0], self.engines[0].policy)

    def decode(self, parts, meanwhile):
        rows, started = [part.rows for part in parts.values()], self.clock.now
        assert sum(rows) <= self.models[0].max_outputs
        if self.models[0].needs_checkpoints:
            assert len(set(rows)) == 1 and rows[0] <= self.models[0].max_rollback_rows
        logits = [self.models[index].decode(*part) for index, part in parts.items()]
        self.clock.now = started + self.costs.seconds(sum(rows), 0)
        self.batches.append(rows)
        return logits

    def answer(self, tokens, sampling=GREEDY, stagger=0):
        request = Request(sampling=sampling, max_tokens=tokens)
        arrivals = [
            (stagger * index, engine, prompt_of(index), request)
            for index, engine in enumerate(self.engines)
        ]
        return together(self.scheduler, arrivals)


def prompt_of(index):
    return [1 + (index + place * place) % 11 for place in range(3 + 14 * (index % 4))]


def with_draft(script, believed=None):
    def make_policy(target):
        milliseconds = {rows: cost / 2 for rows, cost in CHEAP.items()}
        draft = ScriptedModel(script, milliseconds, target.clock)
        return adaptive(target, LookupDrafter(), [model_drafter(draft)], believed)

    return make_policy


def with_lookup(target):
    return adaptive(target, LookupDrafter())


class SharedDraft:
    """A scripted draft model with a slot for each of the target's. It keeps every batch."""

    def __init__(self, script, milliseconds, *, shares):
        self.script, self.milliseconds, self.shares = script, milliseconds, shares
        self.slots, self.batches, self.stats = {}, [], DrafterStats()

    def policy(self, target):
        slot = self.slots[target.index] = ScriptedModel(
            self.script, self.milliseconds, target.clock
        )
        slot.index, slot.score, self.clock = target.index, self.score, target.clock
        stats = {"draft": self.stats.for_another_slot()}
        return AdaptivePolicy(costs(target.milliseconds), None, [model_drafter(slot)], stats)

    def score(self, texts):
        started, rows = self.clock.now, [len(text) for text in texts.values()]
        scores = [self.slots[index].decode(text, 1)[0] for index, text in texts.items()]
        if self.shares:
            self.clock.now = started + costs(self.milliseconds).seconds(sum(rows), 0)
        self.batches.append(rows)
        return scores


def blurred(script, noise):
    other = random_script(99, memory=3, sharpness=noise)
    return lambda context: script(context) + other(context)


def speedup(count, script, milliseconds, make_policy):
    drafted = Slots(count, script, milliseconds, make_policy)
    plain = Slots(count, script, milliseconds, lambda _: FixedPolicy())
    outcomes = drafted.answer(200)
    assert [each.tokens for each in outcomes] == [each.tokens for each in plain.answer(200)]
    steps = sum(each.statistics.steps for each in outcomes)
    sent = sum(each.statistics.drafted for each in outcomes)
    return plain.clock.now / drafted.clock.now, sent / steps


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(seed=4)], ids=["greedy", "sampled"])
@pytest.mark.parametrize("options", [{}, {"kind": RecurrentModel, "max_rollback_rows": 4}], ids=str)
@pytest.mark.parametrize("policy", ["erratic", "fixed", "model"])
def test_replies_equal_those_written_alone(sampling, options, policy):
    script = random_script(1)
    make_policy = {
        "erratic": lambda target: adaptive(target, ErraticDrafter(target.index)),
        "fixed": lambda target: FixedPolicy(9, ErraticDrafter(target.index)),
        "model": with_draft(blurred(script, 1.5)),
    }[policy]
    slots = Slots(5, script, KNEE, make_policy, capacity=80, **options)
    outcomes = slots.answer(60, sampling, stagger=3)
    for index, outcome in enumerate(outcomes):
        alone = make_engine(ScriptedModel(script, capacity=80), FixedPolicy())
        assert outcome.tokens == Outcome(alone, prompt_of(index), sampling, max_tokens=60).tokens
    assert max(map(len, slots.batches)) >= 4
    assert sum(each.statistics.drafted for each in outcomes)
    assert policy == "erratic" or sum(each.statistics.accepted for each in outcomes)


def test_drafts_shorten_as_the_load_grows():
    script = random_script(2, memory=6)
    results = [
        speedup(count, script, KNEE, with_draft(blurred(script, 1))) for count in (1, 2, 4, 8)
    ]
    gains, lengths = zip(*results, strict=True)
    assert list(lengths) == sorted(lengths, reverse=True)
    assert lengths[0] > 3 and lengths[-1] < 0.5
    assert gains[0] > gains[1] > gains[2] > 1.3 and gains[-1] > 0.97


def test_a_draft_model_pays_where_only_a_shared_batch_makes_it_cheap():
    script, dear = random_script(2, memory=6), {1: 30, 4: 31, 16: 35, 32: 40}
    shared, apart = (SharedDraft(blurred(script, 1), dear, shares=it) for it in (True, False))
    assert speedup(4, script, FLAT, shared.policy)[0] > 1.15
    assert sum(len(rows) == 4 for rows in shared.batches) > len(shared.batches) / 3
    # Where sharing turns out to save nothing, the scheduler stops counting on it.
    assert 0.92 < speedup(4, script, FLAT, apart.policy)[0] < 1.05
    assert sum(map(len, apart.batches)) < sum(map(len, shared.batches)) / 3


@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.parametrize(
    "milliseconds", [LINEAR, STAIRCASE, KNEE], ids=["linear", "stairs", "knee"]
)
def test_useless_drafts_cost_a_shared_batch_next_to_nothing(count, milliseconds):
    make_policy = with_draft(random_script(3))
    assert speedup(count, random_script(4), milliseconds, make_policy)[0] > 0.97


def test_costs_that_do_not_hold_for_a_shared_batch_are_corrected():
    script = random_script(2, memory=6)
    believed = {1: 60, 2: 80, 3: 100, 4: 120, 8: 200, 16: 360}
    gain, _ = speedup(2, script, LINEAR, with_draft(blurred(script, 1), believed))
    assert 0.97 < gain < 1


def test_a_shared_batch_is_padded_to_a_cheaper_batch():
    gain, _ = speedup(3, random_script(5), STAIRCASE, with_lookup)
    assert gain > 1.15


def test_the_rows_go_to_the_reply_that_can_use_them():
    repeating, varied = random_script(6, memory=1), random_script(7)

    def script(context):
        return (repeating if context[0] == prompt_of(0)[0] else varied)(context)

    slots = Slots(4, script, KNEE, with_lookup)
    copying, *others = (each.statistics for each in slots.answer(150))
    assert copying.tokens_per_step > 3 > 2 * max(each.tokens_per_step for each in others)


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "qwen3next", "gemma4", "gpt-oss"])
def test_in_llama_cpp_every_kind_of_cache_keeps_its_slots_apart(tmp_path, architecture):
    path = generated.target(architecture).write(tmp_path / "m.gguf")
    prompts = [text_of(length, seed=length) for length in (20, 300, 45, 140)]
    request = Request(sampling=SAMPLING, max_tokens=70)
    with load_pair(path, path, length=3, parallel=4, fit=False, threads=1) as pair:
        for engine in pair.engines:
            spoiling = Spoiling(engine.policy._models[0], 0.25)
            engine.policy = FixedPolicy(3, None, [spoiling])
        scheduler = pair.batch_scheduler(pair.engine.policy)

        def answer(prompts, order):
            arrivals = zip(order, pair.engines, prompts, [request] * 4, strict=True)
            return together(scheduler, list(arrivals))

        first = answer(prompts, (9, 0, 20, 4))
        later = [[*p[:-3], *each.tokens[:5], 7] for p, each in zip(prompts, first, strict=True)]
        second = answer(later, (0, 6, 0, 3))
        for prompt, outcome in zip(prompts + later, first + second, strict=True):
            assert_plain(pair, prompt, outcome.tokens)
    for prompt, outcome in zip(prompts, second, strict=True):
        assert outcome.statistics.cached_tokens >= len(prompt) - 8
    if architecture != "qwen3next":  # It has no snapshots, so it cannot draft in a shared batch.
        assert all(each.statistics.acceptance_rate > 0.3 for each in first)


def test_in_llama_cpp_branches_stay_in_their_slot(tmp_path):
    path = generated.target("llama").write(tmp_path / "m.gguf")
    prompts = [text_of(30, seed=n) for n in range(3)]
    request = Request(sampling=SAMPLING, max_tokens=50)

    class Hedging(Spoiling):
        def propose(self, tokens, draft):
            right = yield from self.inner.propose(tokens, draft)
            if self.random.random() > self.share:
                return right
            return right._replace(
                token=tokens[0], confidence=0.6, alternatives=[(right.token, 0.4)]
            )

    with load_pair(path, path, length=3, parallel=3, fit=False, threads=1) as pair:
        for engine in pair.engines:
            drafter = Hedging(engine.policy._models[0], 0.4)
            engine.policy = adaptive(None, None, [drafter], believed={1: 900, 8: 901, 24: 902})
            engine.clock = Clock()  # It stands still, so the costs stay as they are believed.
        arrivals = [
            (0, each, prompt, request) for each, prompt in zip(pair.engines, prompts, strict=True)
        ]
        outcomes = together(pair.batch_scheduler(pair.engine.policy), arrivals)
        for prompt, outcome in zip(prompts, outcomes, strict=True):
            assert_plain(pair, prompt, outcome.tokens)
            assert sum(bool(step.branches) for step in outcome.steps) > 5
            assert outcome.statistics.tokens_per_step > 1.8
