"""Each kind of head in real llama.cpp, against a forward pass written from its architecture."""

from functools import partial

import numpy as np
import pytest

from localspec.drafters.kinds.eagle import read_host_norms
from localspec.drafters.kinds.lookup import LookupDrafter
from localspec.engine.request import Request
from localspec.engine.spec_decode.asks import answer_alone
from localspec.engine.spec_decode.draft import Draft
from localspec.engine.spec_decode.policy import FixedPolicy
from localspec.llm.slot_manager import SlotManager
from localspec.models import generated
from localspec.models.generated.heads import BLOCK, TAPS
from localspec.runtime import layout
from localspec.runtime.batches.state_log import StateLog
from localspec.runtime.head import HeadContext
from localspec.selftest.steering import SAMPLING, other_than, text_of
from testkit.models import reference
from testkit.models.heads import (
    NORMS_OF_3_1,
    Case,
    assistant,
    convert,
    dflash,
    eagle,
    errors_by_depth,
    load,
    mtp,
    turn,
    two_turns,
    watch,
)
from testkit.models.variants import Eagle
from testkit.pairs import load_pair, switch
from testkit.scripted import FLAT, Clock, Outcome, adaptive, costs, together
from testkit.steering import Watching, assert_plain, drafter_of, reply

TOLERANCE = 0.02  # in logits that spread by about 3. llama.cpp caches keys and values as F16.

CASES = {
    "mtp": mtp,
    "mtp sidecar": partial(mtp, sidecar=True),
    "mtp on qwen35moe": partial(mtp, architecture="qwen35moe"),
    "mtp on qwen3next": partial(mtp, architecture="qwen3next"),
    "mtp of three layers": partial(mtp, architecture="hy_v3", layers=3),
    "assistant": assistant,
    "eagle3": eagle,
    "eagle3 reduced, on gpt-oss": partial(
        eagle, architecture="gpt-oss", scored=100, norm_before_fc=True
    ),
    "eagle3 narrow, on qwen35": partial(
        eagle, architecture="qwen35", width=32, scored=100, norm_before_residual=True
    ),
    "eagle3 after the last layer": partial(eagle, architecture="gpt-oss", taps=[2, 3, 4]),
    "eagle3 on gemma4": partial(eagle, architecture="gemma4"),
    "eagle3 converted": partial(eagle, checkpoint="original", scored=100),
    "eagle3 of speculators": partial(
        eagle, checkpoint="speculators", width=32, scored=100, norm_before_residual=True
    ),
    "eagle3.1": partial(eagle, checkpoint="specforge", scored=100, **NORMS_OF_3_1),
    "eagle3.1 on qwen3next": partial(
        eagle, architecture="qwen3next", checkpoint="speculators", **NORMS_OF_3_1
    ),
    "dflash": dflash,
    "dflash on qwen3next": partial(dflash, architecture="qwen3next"),
    "dflash windowed, on gemma4": partial(dflash, architecture="gemma4", window=True),
    "dflash2": partial(dflash, version=2),
    "dflash2 on qwen35": partial(dflash, architecture="qwen35", version=2, mrope=True),
    "dspark": partial(dflash, version="dspark"),
    "dspark on qwen35, after its anchor": partial(
        dflash, architecture="qwen35", version="dspark", from_anchor=False
    ),
}


@pytest.fixture
def passes(monkeypatch):
    """This gets the number of slots in each pass of a head that is read."""
    counts, run = [], HeadContext._pass

    def counted(context, parts):
        counts.extend([len(parts)] * any(part.scored or part.own for part in parts.values()))
        return run(context, parts)

    monkeypatch.setattr(HeadContext, "_pass", counted)
    return counts


@pytest.mark.parametrize("name", CASES)
def test_draft_logits_match_the_reference(tmp_path, name):
    errors = two_turns(CASES[name](tmp_path), fit=True)
    assert set(errors) == {1, 2, 3}
    assert max(errors.values()) < TOLERANCE


@pytest.mark.parametrize(
    "name",
    [
        "mtp",
        "mtp of three layers",
        "assistant",
        "eagle3",
        "eagle3.1",
        "dflash",
        "dflash2",
        "dspark",
    ],
)
def test_states_that_are_one_position_late_do_not_match(tmp_path, monkeypatch, name):
    write, before = StateLog.write, {}

    def late(log, position, rows):
        before.update(enumerate(rows, position + 1))
        write(
            log, position, np.array([before.get(position + n, row) for n, row in enumerate(rows)])
        )

    monkeypatch.setattr(StateLog, "write", late)
    assert two_turns(CASES[name](tmp_path))[1] > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("dropped", "spoiled"), [({"each_tap": False}, {1, 2, 3}), ({"output_gain": None}, {2, 3})]
)
def test_eagle_3_1_without_either_norm_does_not_match(tmp_path, monkeypatch, dropped, spoiled):
    monkeypatch.setattr(
        "localspec.drafters.kinds.eagle.read_host_norms",
        lambda head: read_host_norms(head)._replace(**dropped),
    )
    errors = two_turns(CASES["eagle3.1"](tmp_path))
    assert {depth for depth, error in errors.items() if error > 5 * TOLERANCE} == spoiled


def test_a_folder_in_bf16_is_converted_to_nearly_the_same_head(tmp_path):
    model, head = generated.target("llama"), Eagle(scored=100, **NORMS_OF_3_1)
    folder = head.write(tmp_path / "my head", "speculators", "BF16")
    forward = partial(reference.eagle, head, model)
    errors = two_turns(Case(model.write(tmp_path / "m.gguf"), folder, forward, TAPS))
    assert max(errors.values()) < 20 * TOLERANCE  # Q8_0 on rows this short


@pytest.mark.parametrize("scaling", ["llama3", "linear"])
def test_a_checkpoints_rope_scaling_is_kept(tmp_path, scaling):
    model, head = generated.target("llama"), Eagle()
    head.layer["rope_scaling"] = {"rope_type": scaling, "factor": 8.0}
    head.layer["rope_scaling"]["original_max_position_embeddings"] = 128
    # Llama 3 keeps wavelengths under 128 / 4, slows those over 128, and blends between.
    blend = ((128 / (2 * np.pi * 500 ** (np.arange(16) / 16)) - 1) / 3).clip(0, 1)
    divisors = 1 / (blend + (1 - blend) / 8) if scaling == "llama3" else 8.0
    convert(head.write(tmp_path / "head", "speculators"), tmp_path / "head.gguf")
    forward = partial(reference.eagle, head, model, divisors=divisors)
    case = Case(model.write(tmp_path / "m.gguf"), tmp_path / "head.gguf", forward, TAPS)
    assert max(two_turns(case).values()) < TOLERANCE


@pytest.mark.parametrize(
    "name", ["mtp", "assistant", "eagle3 reduced, on gpt-oss", "dflash windowed, on gemma4"]
)
def test_a_head_reads_a_prompt_longer_than_the_log_as_the_target_does(tmp_path, monkeypatch, name):
    monkeypatch.setattr(layout, "_LOG_BYTES", 0)
    case = CASES[name](tmp_path)
    with load(case) as pair:
        watcher = watch(pair)
        reply(pair, text_of(450), 6)
        assert watcher._head.states.capacity == 256
    assert max(errors_by_depth(case, watcher.seen).values()) < TOLERANCE


def test_a_head_that_is_activated_too_late_goes_on_from_the_states_that_are_left(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(layout, "_LOG_BYTES", 0)
    case, prompt = eagle(tmp_path), text_of(450)
    with load(case) as pair:
        watcher = watch(pair)
        turn(pair, watcher, prompt, 3)
        skipped = watcher._rows[0] - 1
    text, draft, logits = watcher.seen[0]
    states = reference.target_states(case.target, text, case.taps)
    assert 450 - 256 <= skipped < 200
    expected = case.forward(states[skipped:], text[skipped:], draft)
    np.testing.assert_allclose(logits, expected, atol=TOLERANCE)


@pytest.mark.parametrize("name", ["mtp of three layers", "eagle3", "dflash2"])
def test_a_head_follows_another_drafters_proposals_and_a_branch(tmp_path, name):
    class Branching(FixedPolicy):
        """The proposal is wrong, and a branch of two tokens is right."""

        def draft(self, tokens, budget):
            own = answer_alone(watcher.inner.propose(tokens, []))
            watcher.start(tokens, watcher.sampler)  # so that it has to walk through the draft
            answer_alone(watcher.inner.propose(tokens, [own.token]))
            right, then = watcher.truth[len(tokens) :][:2]
            rows = [own._replace(token=token) for token in (other_than(right), right, then)]
            return Draft(rows, [0, 0, 2])

    case = CASES[name](tmp_path)
    with load(case) as pair:
        watcher = watch(pair)
        pair.engine.policy = Branching(1, None, [watcher])
        outcome = turn(pair, watcher, text_of(30), 13)
    assert outcome.statistics.accepted == 8
    errors = errors_by_depth(case, watcher.seen)
    assert set(errors) == {1, 2} and max(errors.values()) < TOLERANCE


@pytest.mark.parametrize("name", ["dflash", "dflash2", "dspark"])
def test_a_block_head_goes_on_from_any_branch_with_no_other_pass(tmp_path, passes, name):
    case, text = CASES[name](tmp_path), text_of(30)
    with load(case) as pair:
        watcher = watch(pair)
        text += reply(pair, text, 1).tokens
        first = answer_alone(watcher.inner.propose(text, ()))
        second, other = (
            answer_alone(watcher.inner.propose(text, (first.token,))),
            first.alternatives,
        )
        answer_alone(watcher.inner.propose(text, (first.token, second.token)))
        passes.clear()
        assert answer_alone(watcher.inner.propose(text, (other[0][0],))) and not passes
    assert max(errors_by_depth(case, watcher.seen).values()) < TOLERANCE


def test_two_heads_share_a_target_and_either_can_go(tmp_path):
    first, second = eagle(tmp_path), dflash(tmp_path)
    with load_pair(first.target, second.draft, first.draft, length=3, threads=1) as pair:
        reply(pair, text_of(20), 5)
        switch(pair, first.draft, length=3)
        watcher = watch(pair)
        turn(pair, watcher, text_of(50), 8)
        switch(pair, "none")
        assert_plain(pair, text_of(20), reply(pair, text_of(20), 5).tokens)
    assert max(errors_by_depth(first, watcher.seen).values()) < TOLERANCE


@pytest.mark.parametrize("context", [4, 23, 256])
@pytest.mark.parametrize("name", ["mtp", "mtp of three layers", "assistant", "eagle3", "dflash2"])
def test_a_reply_can_fill_the_context(tmp_path, name, context):
    with load(CASES[name](tmp_path), ctx=context, kv_type="q8_0") as pair:
        assert len(reply(pair, text_of(1), 1000).tokens) == context - 1


def test_a_head_that_overflows_does_not_end_the_reply(tmp_path):
    case, head = eagle(tmp_path), Eagle().as_gguf()
    head.changed(weights={"output_norm": head.weights["output_norm"] * np.nan}).write(case.draft)
    with load(case) as pair:
        assert_plain(pair, text_of(20), reply(pair, text_of(20), 20).tokens)


def draft_on_a_flat_curve(pair, monkeypatch):
    """A scripted clock makes the target slow, so that the head is worth asking."""
    clock, decode = Clock(), pair.slots[0].decode

    def timed(tokens, outputs, parents=(), meanwhile=None):
        clock.now += costs(FLAT).seconds(len(tokens), 0)
        return decode(tokens, outputs, parents)

    monkeypatch.setattr(pair.slots[0], "decode", timed)
    policy = adaptive(None, LookupDrafter(), [drafter_of(pair)], believed=FLAT)
    pair.engine.policy, pair.engine.clock = policy, clock


@pytest.mark.parametrize("name", ["mtp of three layers", "assistant", "eagle3.1", "dflash2"])
def test_the_policy_mixes_a_head_with_lookup(tmp_path, monkeypatch, name):
    with load(CASES[name](tmp_path)) as pair:
        draft_on_a_flat_curve(pair, monkeypatch)
        outcome = reply(pair, text_of(200), 100)
        assert_plain(pair, text_of(200), outcome.tokens)
    assert len(outcome.statistics.by_drafter) == 2


@pytest.mark.parametrize("architecture", ["qwen35", "qwen3next"])
def test_a_head_that_is_mostly_right_gains_on_a_hybrid(tmp_path, monkeypatch, architecture):
    path = generated.target(architecture, mtp_layers=1, context=0.1).write(tmp_path / "m.gguf")
    with load(Case(path, "mtp", None)) as pair:
        draft_on_a_flat_curve(pair, monkeypatch)
        outcome = reply(pair, text_of(30), 200)
        assert_plain(pair, text_of(30), outcome.tokens)
    accepted, drafted = outcome.statistics.by_drafter["mtp"]
    assert 100 < accepted < drafted


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_head_costs_only_what_is_left_to_do(tmp_path, name):
    with load(CASES[name](tmp_path)) as pair:
        text = [*text_of(30), *reply(pair, text_of(30), 1).tokens]
        head = drafter_of(pair)
        fresh, behind = head.propose_cost(len(text)), head.propose_cost(len(text), [5, 6])
        answer_alone(head.propose(text, []))
        begun = head.propose_cost(len(text), [5])
    assert behind.first_seconds == pytest.approx(fresh.first_seconds + 2 * fresh.later_seconds)
    assert begun.first_seconds == begun.later_seconds
    assert begun.max_tokens == fresh.max_tokens - 1
    assert (fresh.max_tokens == BLOCK - 1) == (name == "dflash")


IN_SLOTS = ["mtp", "mtp of three layers", "assistant", "eagle3", "dflash", "dflash2 on qwen35"]


@pytest.mark.parametrize("name", [*IN_SLOTS, "dflash windowed, on gemma4", "dspark"])
def test_slots_share_a_heads_passes_and_nothing_else(tmp_path, passes, name):
    case, request = CASES[name](tmp_path), Request(sampling=SAMPLING, max_tokens=14)
    prompts = [text_of(20 + 9 * slot, seed=slot) for slot in range(3)]
    with load(case, parallel=3) as pair:
        watchers = [Watching(engine.policy._models[0]) for engine in pair.engines]
        pair.engine.policy = FixedPolicy()
        for watcher, prompt in zip(watchers, prompts, strict=True):
            watcher.truth = [*prompt, *reply(pair, prompt, 14).tokens]
        for engine, watcher in zip(pair.engines, watchers, strict=True):
            engine.policy = FixedPolicy(3, None, [watcher])
        arrivals = [(2 - slot, pair.engines[slot], prompts[slot], request) for slot in range(3)]
        outcomes = together(pair.batch_scheduler(pair.engine.policy), arrivals)
        for prompt, outcome in zip(prompts, outcomes, strict=True):
            assert_plain(pair, prompt, outcome.tokens)
            assert outcome.statistics.accepted
    assert max(passes) == 3 or (name == "mtp of three layers" and max(passes) == 2)
    for watcher in watchers:
        assert max(errors_by_depth(case, watcher.seen).values()) < TOLERANCE


@pytest.mark.parametrize("name", IN_SLOTS)
def test_the_prompt_cache_keeps_a_heads_cache(tmp_path, name):
    case, prompt = CASES[name](tmp_path), text_of(90)
    with load(case) as pair:
        watcher, slot_manager = watch(pair), SlotManager(pair, ram=2**30)

        def ask(prompt):
            outcome = Outcome(slot_manager.acquire(prompt), prompt, SAMPLING, max_tokens=8)
            slot_manager.release(pair.engine)
            return outcome

        later = [*prompt, *ask(prompt).tokens, *text_of(5, seed=1)]
        ask(text_of(30, seed=2))
        watcher.seen.clear()
        assert ask(later).statistics.cached_tokens > len(prompt)
    assert max(errors_by_depth(case, watcher.seen).values()) < TOLERANCE
