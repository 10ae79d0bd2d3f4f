"""Where rounding depends on the batch, seeded requests must get the same batches every time."""

import random
import time
from functools import partial
from itertools import count

import pytest

from localspec.engine.decoder import TEMPLATE_SUFFIX_TOKENS
from localspec.llm.slot_manager import SlotManager
from localspec.models import generated
from localspec.runtime.context import Context
from localspec.runtime.library import kernels
from localspec.sampling import Sampling
from localspec.selftest.steering import SAMPLING, text_of
from testkit.clients.commands import run_json
from testkit.models import heads
from testkit.pairs import load_pair
from testkit.scripted import GREEDY, Outcome


def with_itself(folder, architecture="llama"):
    path = generated.target(architecture).write(folder / "m.gguf")
    return heads.Case(path, path, None)


CASES = {
    "a draft model": with_itself,
    "a window": partial(with_itself, architecture="gemma4"),
    "mtp on a hybrid": heads.mtp,
    "eagle": heads.eagle,
    "dflash": heads.dflash,
}
PROMPT = text_of(30) * 10


@pytest.fixture
def stock(monkeypatch):
    """The engine takes the kernels for stock ones. These tests watch batches, not rounding."""
    kernels.in_use()
    monkeypatch.setattr(kernels, "in_use", lambda: kernels.Kernels(kernels.STOCK, "A test asks."))


@pytest.fixture
def batches(monkeypatch):
    """This gets each batch of each model. Any of them may take much longer than usual."""
    seen, decode, delays = [], Context.decode, random.Random()

    def watched(context, parts, meanwhile=None):
        for index, part in parts.items():
            seen.append((context, len(context.slots[index].tokens), [*part.tokens], part.parents))
        time.sleep(delays.choice([0, 0, 0, 0.004]))
        return decode(context, parts, meanwhile)

    monkeypatch.setattr(Context, "decode", watched)
    return seen


def load(case, **settings):
    return load_pair(case.target, case.draft, "lookup", fit=False, threads=1, **settings)


def ask(pair, batches, prompt=PROMPT, sampling=SAMPLING, slot_manager=None):
    """Return the outcome, and the target's batches from the prompt's last one on."""
    batches.clear()
    engine = slot_manager.acquire(prompt) if slot_manager else pair.engine
    outcome = Outcome(engine, prompt, sampling, max_tokens=40)
    if slot_manager:
        slot_manager.release(engine)
    own = [batch for context, *batch in batches if context is pair.context]
    return outcome, [batch for batch in own if batch[0] >= len(prompt) - TEMPLATE_SUFFIX_TOKENS]


@pytest.mark.parametrize("length", [None, 3])
@pytest.mark.parametrize("name", CASES)
def test_a_series_keeps_its_cache_and_repeats_whatever_the_clock_or_a_random_reply_does(
    stock, batches, tmp_path, name, length
):
    def series():
        with load(case, length=length) as pair:
            first, seen = ask(pair, batches)
            assert first.statistics.drafted > 0 or length is None
            follow_up = [*PROMPT, *first.tokens, *text_of(20, seed=1)]
            second, later = ask(pair, batches, follow_up)
            assert second.statistics.cached_tokens >= len(PROMPT) + len(first.tokens) - 4
            again, repeated = ask(pair, batches, follow_up)
            assert (again.tokens, repeated) == (second.tokens, later)
            assert again.statistics.cached_tokens == len(follow_up) - TEMPLATE_SUFFIX_TOKENS
            Outcome(pair.engine, [*PROMPT[:200], 5, 6], Sampling(), max_tokens=30)
            return seen, later, ask(pair, batches, [*PROMPT[:250], *first.tokens[:20]])[1]

    case = CASES[name](tmp_path)
    assert series() == series()


def test_a_greedy_request_drafts_from_earlier_greedy_replies_alone(stock, tmp_path):
    def accepted_after(sampling):
        with load_pair(path, "lookup", length=3, fit=False) as pair:
            Outcome(pair.engine, [7, 5], sampling, max_tokens=8)
            return Outcome(pair.engine, [9, 5], GREEDY, max_tokens=8).statistics.accepted

    path = generated.target("llama", context=0).write(tmp_path / "m.gguf")
    assert accepted_after(GREEDY) >= 4 + accepted_after(Sampling(top_k=1))


def test_a_seeded_request_still_drafts_by_the_tables_costs(stock, batches, tiny, monkeypatch):
    seconds = count(0.01, 1e-6)
    monkeypatch.setattr("localspec.engine.costs.profiling._time_step", lambda *_: next(seconds))
    with load_pair(tiny, "lookup") as pair:
        outcome, _ = ask(pair, batches, sampling=GREEDY)
    assert outcome.statistics.accepted > 10


def test_a_prompt_in_the_prompt_cache_is_still_reused(stock, batches, tmp_path):
    with load(heads.mtp(tmp_path)) as pair:
        slot_manager = SlotManager(pair, 2**30)
        _, expected = ask(pair, batches, slot_manager=slot_manager)
        ask(pair, batches, text_of(50, seed=1), slot_manager=slot_manager)
        outcome, found = ask(pair, batches, slot_manager=slot_manager)
    assert (found, outcome.statistics.cached_tokens) == (expected, 292)


def test_without_a_seed_or_on_invariant_kernels_the_whole_cache_is_reused(tiny, request):
    def reused(sampling):
        with load_pair(tiny, "lookup") as pair:
            outcomes = [Outcome(pair.engine, PROMPT, sampling, max_tokens=3) for _ in range(2)]
        return outcomes[1].statistics.cached_tokens

    assert reused(SAMPLING) == 299
    request.getfixturevalue("stock")
    assert (reused(Sampling()), reused(SAMPLING)) == (299, 292)


def test_timings_that_cannot_be_stored_leave_a_seeded_request_plain(stock, batches, tiny, home):
    home.mkdir()
    (home / "calibration").write_text("This is no folder.")
    with load_pair(tiny, "lookup") as pair:
        assert ask(pair, batches, sampling=GREEDY)[0].statistics.drafted == 0


def test_the_same_command_gives_the_same_reply_on_the_stock_kernels(smollm2, monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, kernels.STOCK)
    question = "Repeat this list, and then describe each item: " + "a pear, a plum, a fig, " * 4
    command = "chat", smollm2("360M", "Q4_K_M"), "--draft", "lookup", "-p", question, "--seed", 3
    first, *others = (run_json(*command, "--max-tokens", 64) for _ in range(3))
    for other in others:
        assert other["tokens"] == first["tokens"]
        assert (other["steps"], other["drafted"]) == (first["steps"], first["drafted"])
