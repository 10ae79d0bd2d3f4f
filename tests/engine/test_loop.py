import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.drafters.kinds.lookup import LookupDrafter
from localspec.engine.events import Step
from localspec.engine.request import Request
from localspec.engine.sampling.sampler import Sampler
from localspec.engine.spec_decode.policy import FixedPolicy
from localspec.errors import PromptTooLongError
from localspec.sampling import Sampling
from testkit.scripted import (
    CHEAP,
    END,
    FLAT,
    GREEDY,
    STAIRCASE,
    VOCABULARY,
    ErraticDrafter,
    Outcome,
    RecurrentModel,
    ScriptedModel,
    adaptive,
    make_engine,
    model_drafter,
    random_script,
    reciting,
)

PROMPT = [1, 2, 3]

samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0.0, 0.4, 1.0, 2.5]),
    top_k=st.sampled_from([0, 1, 4]),
    top_p=st.sampled_from([1.0, 0.8]),
    min_p=st.sampled_from([0.0, 0.1]),
    repeat_penalty=st.sampled_from([1.0, 1.4]),
    frequency_penalty=st.sampled_from([0.0, 0.3]),
    repeat_last_n=st.sampled_from([3, 64]),
    seed=st.integers(-5, 2**70),
)
prompts = st.lists(st.integers(1, VOCABULARY - 1), min_size=1, max_size=20)


def without_an_engine(script, prompt, sampling, limit):
    tokens, sampler = list(prompt), Sampler(sampling)
    while len(tokens) - len(prompt) < limit:
        token = sampler.sample(script(tokens).astype(np.float32), tokens)
        if token == END:
            break
        tokens.append(token)
    return tokens[len(prompt) :]


@settings(max_examples=300)
@given(data=st.data(), seed=st.integers(0, 1000), sampling=samplings, max_tokens=st.integers(1, 50))
def test_no_drafter_or_policy_changes_the_tokens(data, seed, sampling, max_tokens):
    memory = data.draw(st.sampled_from([1, 2, None]), "memory")
    script, other = random_script(seed, memory=memory, ends=True), random_script(seed + 1)
    scripts = {"wrong": other, "noisy": lambda context: script(context) + other(context) / 2}

    max_rollback_rows = data.draw(st.sampled_from([None, None, 1, 4]), "max_rollback_rows")
    make = ScriptedModel
    if max_rollback_rows:
        make = partial(RecurrentModel, max_rollback_rows=max_rollback_rows)
    curve = data.draw(st.sampled_from([STAIRCASE, FLAT]), "curve")
    capacity = data.draw(st.integers(24, 120), "capacity")
    max_batch = data.draw(st.sampled_from([5, 32]), "max_batch")
    target = make(script, curve, capacity=capacity, max_batch=max_batch)
    target.is_gpu = data.draw(st.booleans(), "is_gpu")

    kinds = st.sampled_from(["right", "wrong", "noisy", "short"])
    drafters = []
    for kind in data.draw(st.lists(kinds, max_size=2, unique=True), "models"):
        room = 16 if kind == "short" else capacity
        model = make(scripts.get(kind, script), CHEAP, target.clock, room, max_batch)
        drafters.append(model_drafter(model, kind))
    lookup = data.draw(st.sampled_from([None, LookupDrafter(), ErraticDrafter(seed)]), "lookup")
    length = data.draw(st.none() | st.integers(0, 12), "length")
    fixed = FixedPolicy(length or 0, lookup, drafters)
    engine = make_engine(target, adaptive(target, lookup, drafters) if length is None else fixed)

    history = []
    for turn in data.draw(st.lists(prompts, min_size=1, max_size=3), "turns"):
        prompt = [*history, *turn][-(capacity - 1) :]
        outcome = Outcome(engine, prompt, sampling, max_tokens=max_tokens)
        limit = min(max_tokens, capacity - len(prompt))
        assert outcome.tokens == without_an_engine(script, prompt, sampling, limit)
        assert outcome.finished.reason == ("length" if len(outcome.tokens) == limit else "stop")
        history = prompt + outcome.tokens
        assert target.tokens == history[: len(target.tokens)]
        assert max_rollback_rows or len(target.tokens) >= len(history) - 1


def test_sampled_frequencies_follow_the_target_whatever_the_draft_prefers():
    script, trials = random_script(5, memory=1, sharpness=1.0), 3000
    target = ScriptedModel(script)
    draft = model_drafter(ScriptedModel(lambda c: script(c) + random_script(6, sharpness=1.0)(c)))
    engine, counts, accepted = make_engine(target, FixedPolicy(2, None, [draft])), Counter(), 0
    for seed in range(trials):
        sampling = Sampling(temperature=0.8, top_k=0, top_p=1, min_p=0, seed=seed)
        outcome = Outcome(engine, PROMPT, sampling, max_tokens=4)
        counts[outcome.tokens[2]] += 1
        accepted += outcome.statistics.accepted

    weights = np.exp([script([token]) / 0.8 for token in range(VOCABULARY)])
    transitions = weights / weights.sum(axis=1, keepdims=True)
    assert 0.5 * trials < accepted < 1.8 * trials
    for token, share in enumerate(np.linalg.matrix_power(transitions, 3)[PROMPT[-1]]):
        assert abs(counts[token] - trials * share) <= 4 * math.sqrt(trials * share)


def drafted_recital(reply, pieces=(), capacity=4096):
    script = reciting(PROMPT, reply)
    target = ScriptedModel(script, capacity=capacity)
    draft = model_drafter(ScriptedModel(script, capacity=capacity))
    return make_engine(target, FixedPolicy(7, None, [draft]), pieces)


def test_an_end_token_inside_an_accepted_draft_cuts_reply_and_cache():
    engine = drafted_recital([4, 5, 6, END, 7, 8, 9])
    outcome = Outcome(engine, PROMPT)
    assert engine.target.batches[1] == [4, 5, 6, END, 7, 8, 9, END]
    assert (outcome.text, outcome.finished.reason) == ("def", "stop")
    assert engine.target.tokens == [*PROMPT, 4, 5, 6]
    assert (outcome.statistics.drafted, outcome.statistics.accepted) == (7, 3)


def test_a_stop_string_inside_an_accepted_draft_cuts_reply_and_cache():
    engine = drafted_recital([4, 5, 6, 7, 8, 9], {5: b"one ST", 6: b"OP two"})
    outcome = Outcome(engine, PROMPT, stop=("never", "STOP"))
    assert (outcome.text, outcome.finished.reason) == ("done ", "stop")
    assert outcome.tokens == [4, 5, 6]
    assert engine.target.tokens == [*PROMPT, 4, 5]


@given(
    reply=st.lists(st.integers(1, 3), max_size=30),
    stop=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_text_ends_before_the_first_stop_string_to_be_completed(reply, stop):
    whole = "".join(chr(96 + token) for token in reply)
    expected = whole
    for end in range(len(whole), 0, -1):
        if found := [whole.index(string) for string in stop if string in whole[:end]]:
            expected = whole[: min(found)]
    assert Outcome(drafted_recital(reply), PROMPT, stop=tuple(stop)).text == expected


@pytest.mark.parametrize("letters_before", range(9))
def test_a_character_split_over_tokens_and_steps_streams_whole(letters_before):
    pieces = {5 + index: bytes([byte]) for index, byte in enumerate("🦊".encode())}
    outcome = Outcome(drafted_recital([1] * letters_before + [5, 6, 7, 8, 2], pieces), PROMPT)
    assert [piece.text for piece in outcome.pieces] == [*"a" * letters_before, "🦊", "b"]


def test_half_a_character_at_the_limit_is_dropped():
    outcome = Outcome(drafted_recital([1, 5, 6], {5: b"\xc3", 6: b"\xa9"}), PROMPT, max_tokens=2)
    assert outcome.text == "a"


def test_drafts_shrink_at_the_end_of_the_context():
    outcome = Outcome(drafted_recital([4] * 50, capacity=16), PROMPT)
    assert [len(step.drafted) for step in outcome.steps] == [0, 7, 3]
    assert (len(outcome.tokens), outcome.finished.reason) == (13, "length")


def test_a_second_turn_evaluates_only_its_new_tokens():
    script = random_script(1)
    target, draft = ScriptedModel(script), ScriptedModel(script)
    engine = make_engine(target, FixedPolicy(3, None, [model_drafter(draft)]))
    reply = Outcome(engine, PROMPT, max_tokens=21).tokens
    target.batches.clear()
    draft.batches.clear()
    second = Outcome(engine, [*PROMPT, *reply, 7, 8], max_tokens=3)
    assert target.batches[0] == [reply[-1], 7, 8]
    assert draft.batches[0] == [*reply[-2:], 7, 8, second.tokens[0]]
    assert second.statistics.cached_tokens == 23


@pytest.mark.parametrize("events_before_cancelling", range(1, 9))
def test_cancelling_at_any_point_leaves_the_engine_usable(events_before_cancelling):
    script, prompt = random_script(2), [1, 2, 3, 4] * 20
    target, draft = ScriptedModel(script), model_drafter(ScriptedModel(script))
    engine, seen = make_engine(target, FixedPolicy(3, LookupDrafter(), [draft])), []
    for event in engine.generate(
        prompt, Request(sampling=GREEDY), lambda: len(seen) >= events_before_cancelling
    ):
        seen.append(event)
    assert seen[-1].reason == "interrupted"
    assert len(seen[-1].tokens) == sum(event.tokens for event in seen if isinstance(event, Step))
    expected = without_an_engine(script, prompt, GREEDY, 20)
    assert Outcome(engine, prompt, max_tokens=20).tokens == expected


def test_statistics_follow_their_definitions():
    engine = drafted_recital([4] * 50)
    statistics = Outcome(engine, PROMPT, max_tokens=17).statistics
    assert (statistics.steps, statistics.drafted, statistics.accepted) == (3, 14, 14)
    assert statistics.time_to_first_token == pytest.approx(FLAT[3] / 1000)
    assert statistics.tokens_per_second == pytest.approx(16 / (2 * FLAT[8] / 1000))
    assert statistics.seconds == pytest.approx(engine.clock())


def test_a_prompt_that_fills_the_context_is_refused():
    with pytest.raises(PromptTooLongError, match="16 tokens"):
        Outcome(drafted_recital([4], capacity=16), [1] * 16)
