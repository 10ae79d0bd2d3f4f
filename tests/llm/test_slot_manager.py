"""Reusing what has been read, in real llama.cpp, whatever comes between two steps."""

import pytest

from localspec.llm.slot_manager import SlotManager
from localspec.models import generated
from localspec.selftest.steering import SAMPLING, text_of
from testkit.pairs import load_pair
from testkit.scripted import Outcome
from testkit.steering import assert_plain

PLENTY = 2**30


def load(folder, architecture="llama", **settings):
    path = generated.target(architecture).write(folder / "m.gguf")
    return load_pair(path, path, length=3, ctx=1024, fit=False, threads=1, **settings)


def ask(slot_manager, prompt, **options):
    engine = slot_manager.acquire(prompt, **options)
    outcome = Outcome(engine, prompt, SAMPLING, max_tokens=12)
    slot_manager.release(engine)
    return outcome


def unread(outcome):
    return outcome.statistics.prompt_tokens - outcome.statistics.cached_tokens


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("architecture", ["llama", "qwen35", "qwen3next", "gemma4"])
def test_side_requests_cost_a_conversation_nothing(tmp_path, architecture, slots):
    with load(tmp_path, architecture, parallel=slots) as pair:
        slot_manager, prompt = SlotManager(pair, PLENTY), text_of(400)
        first = ask(slot_manager, prompt)
        for side in range(1, 12):
            ask(slot_manager, [*prompt[:5], *text_of(40, seed=side)])
        later = [*prompt[:-4], *first.tokens[3:], *text_of(10, seed=50)]
        engine = slot_manager.acquire(later)
        draft = pair.caches(engine.target.index)[1].slot
        assert draft.tokens[:400] == prompt
        second = Outcome(engine, later, SAMPLING, max_tokens=20)
        assert_plain(pair, later, second.tokens)
    assert unread(second) <= len(later) - len(prompt) + 8
    assert second.statistics.acceptance_rate > 0.9


def test_a_slot_borrows_a_prefix_from_one_that_is_busy(tmp_path):
    with load(tmp_path, parallel=2) as pair:
        slot_manager, system = SlotManager(pair, PLENTY), text_of(200)
        Outcome(slot_manager.acquire([*system, 5, 6]), [*system, 5, 6], SAMPLING, max_tokens=5)
        second = ask(slot_manager, [*system, 7, 8, 9])
        assert_plain(pair, [*system, 7, 8, 9], second.tokens)
    assert unread(second) == 3


def test_the_prompt_cache_stays_within_its_ram(tmp_path):
    with load(tmp_path) as pair:
        measuring = SlotManager(pair, PLENTY)
        ask(measuring, text_of(100))
        ask(measuring, text_of(100, seed=1))
        slot_manager = SlotManager(pair, ram := int(2.5 * measuring.prompt_cache_bytes))
        for seed in range(2, 8):
            ask(slot_manager, text_of(100, seed=seed))
            assert slot_manager.prompt_cache_bytes <= ram
        assert unread(ask(slot_manager, text_of(100, seed=6))) == 1
        assert unread(ask(slot_manager, text_of(100, seed=2))) == 100


def test_a_conversation_that_just_goes_on_is_never_copied(tmp_path):
    with load(tmp_path) as pair:
        slot_manager, text = SlotManager(pair, PLENTY), text_of(100)
        for turn in range(4):
            text = [*text[:-3], *ask(slot_manager, text).tokens[:4], *text_of(30, seed=turn)]
        assert slot_manager.prompt_cache_bytes == 0
        assert unread(ask(slot_manager, text, reuse=False)) == len(text)


@pytest.mark.parametrize("slots", [1, 2])
def test_a_prompt_takes_nothing_from_another_salt(tmp_path, slots):
    with load(tmp_path, parallel=slots) as pair:
        slot_manager, prompt = SlotManager(pair, PLENTY), text_of(100)
        salts = ["first", "second", "", "first", "second", "third", ""]
        counts = [unread(ask(slot_manager, prompt, salt=salt)) for salt in salts]
        slot_manager.acquire(prompt, "fourth")
        assert [] in [pair.caches(slot)[1].slot.tokens for slot in range(slots)]
    assert counts == [100, 100, 100, 1, 1, 100, 1]
