"""The engine on llama.cpp and SmolLM2."""

import llama_cpp
import pytest

from localspec.engine.spec_decode.reproducible import CostTable, ReproduciblePolicy
from localspec.sampling import Sampling
from testkit.pairs import chat_prompt, home_at, load_pair, switch
from testkit.scripted import CHEAP, FLAT, GREEDY, Outcome, costs

SEEDED = Sampling(temperature=0.8, top_k=0, top_p=1, min_p=0, seed=11)
QUESTIONS = (
    "Rename x to total in this function:\n\ndef add(items):\n    x = 0\n    for item in items:\n"
    "        x += item\n    return x",
    "Describe a harbour at dawn.",
)
TOKENS = 32


@pytest.fixture(scope="module")
def pair(smollm2, tmp_path_factory):
    with home_at(tmp_path_factory.mktemp("home")), load_pair(smollm2("360M", "Q4_K_M")) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def plain_replies(pair):
    switch(pair, "none")
    return {
        (question, sampling): reply(pair, question, sampling).tokens
        for question in QUESTIONS
        for sampling in (GREEDY, SEEDED)
    }


def reply(pair, question, sampling):
    return Outcome(pair.engine, chat_prompt(pair, question), sampling, max_tokens=TOKENS)


def drafters_accepted_in(plain_replies, pair):
    """Write each reply again, and hold it to the plain one."""
    used = set()
    for (question, sampling), plain in plain_replies.items():
        pair.lookup_texts.history.clear()  # Lookup would draft all of an earlier case's reply.
        outcome = reply(pair, question, sampling)
        assert outcome.tokens == plain
        used |= {name for name, (accepted, _) in outcome.statistics.by_drafter.items() if accepted}
    return used


@pytest.mark.parametrize(
    ("drafters", "length"), [(["lookup"], 5), (["model"], 3), (["model", "lookup"], 7)]
)
def test_every_drafter_gives_the_plain_reply(pair, plain_replies, smollm2, drafters, length):
    small = smollm2("135M", "Q4_0")
    switch(pair, *(small if each == "model" else each for each in drafters), length=length)
    assert drafters_accepted_in(plain_replies, pair) == set(pair.drafter_names)


def test_the_adaptive_policy_drafts_and_gives_the_plain_reply(pair, plain_replies, smollm2):
    """By the clock it may rightly never draft, so it also gets fixed costs at which drafts pay."""
    switch(pair, smollm2("135M", "Q4_0"), "lookup")
    assert pair.engine.policy.is_adaptive and len(pair.drafter_names) == 2
    drafters_accepted_in(plain_replies, pair)

    table = CostTable(costs(FLAT).to_json(), [costs(CHEAP).to_json()])
    lookup = pair.lookup_texts.drafter(with_history=False)
    pair.engine.policy = ReproduciblePolicy(None, lookup, pair.neural_drafters, table=table)
    assert drafters_accepted_in(plain_replies, pair) == set(pair.drafter_names)


def test_sampling_departs_from_greedy(plain_replies):
    assert plain_replies[QUESTIONS[1], SEEDED] != plain_replies[QUESTIONS[1], GREEDY]


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED, Sampling(seed=3, repeat_penalty=1.2)])
def test_the_target_as_its_own_draft_is_always_accepted(smollm2, sampling):
    path = smollm2("135M", "Q4_0")
    with load_pair(path, path, length=4) as pair:
        prompt = chat_prompt(pair, "Write a long story.")
        outcome = Outcome(pair.engine, prompt, sampling, max_tokens=80)
    assert outcome.statistics.drafted > 40
    # The last step's draft may go on past the end token.
    assert all(step.accepted == step.drafted for step in outcome.steps[:-1])


def test_plain_greedy_equals_llama_cpp_python(pair, plain_replies):
    llama = llama_cpp.Llama(str(pair.target.shards[0]), n_ctx=512, flash_attn=True, verbose=False)
    for question in QUESTIONS:
        theirs = []
        for token in llama.generate(chat_prompt(pair, question), temp=0, repeat_penalty=1):
            if token == llama.token_eos() or len(theirs) == TOKENS:
                break
            theirs.append(token)
        assert len(theirs) > 10
        assert theirs == plain_replies[question, GREEDY]
    llama.close()
