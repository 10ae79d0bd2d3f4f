"""The server's prompt cache on disk, across restarts of real llama.cpp."""

import errno
import os
import shutil
import threading
from functools import partial
from itertools import count

import pytest

from localspec.llm import prompt_keeper as keeper
from localspec.llm.caches import disk, file, model_cache
from localspec.models import generated
from localspec.runtime.batches.prefill_time import PrefillTime
from localspec.selftest.steering import text_of
from localspec.store.caches import UNKNOWN_SENDER, prompt_cache_folder
from testkit.caches import answer, has_ended, served, slow_prefills, submit, work
from testkit.models import heads
from testkit.pairs import Notices
from testkit.steering import assert_plain

SYSTEM, KEPT = text_of(300), 292
FIRST, SECOND = text_of(30, seed=1), text_of(45, seed=2)


def own_draft(folder, architecture):
    path = generated.target(architecture).write(folder / "m.gguf")
    return heads.Case(path, path, None)


PAIRS = {
    **{name: partial(own_draft, architecture=name) for name in ("llama", "qwen3next", "gemma4")},
    "mtp": heads.mtp,
    "assistant": heads.assistant,
    "eagle3": heads.eagle,
    "dflash": partial(heads.dflash, architecture="qwen35", window=True),
}


@pytest.fixture(autouse=True)
def _slow(monkeypatch, tmp_path):
    slow_prefills(monkeypatch, tmp_path)


@pytest.fixture
def model(tmp_path):
    return generated.target("llama").write(tmp_path / "m.gguf")


def stored():
    return {path: path.read_bytes() for path in prompt_cache_folder().glob("*")}


def cached_after_restart(model, system=SYSTEM, salt="", **flags):
    with served(model, **flags) as llm:
        return answer(llm, system, FIRST, salt=salt).statistics.cached_tokens


def proposals_of(llm):
    """Return a list that gets all that the pair's drafter proposes."""
    drafter, seen = llm.pair.neural_drafters[0], []
    propose = drafter.propose

    def watched(*asked):
        seen.append(proposal := (yield from propose(*asked)))
        return proposal

    drafter.propose = watched
    return seen


@pytest.mark.parametrize("name", PAIRS)
def test_a_restart_keeps_the_reply_and_the_drafts_and_stores_no_question(tmp_path, name):
    case = PAIRS[name](tmp_path)
    run = partial(served, case.target, case.draft, length=3)
    with run() as llm:
        answer(llm, [], text_of(400, seed=3))  # The slots hold another's text.
        expected_drafts, expected = proposals_of(llm), answer(llm, SYSTEM, SECOND)
    after_second = stored()
    shutil.rmtree(prompt_cache_folder())
    with run() as llm:
        answer(llm, [], text_of(400, seed=4))
        answer(llm, SYSTEM, FIRST)
    assert stored() == after_second and len(stored()) == 1 + (case.draft == case.target)

    with run() as llm:
        drafts, finished = proposals_of(llm), answer(llm, SYSTEM, SECOND)
        read = [cache.slot.prefill_time.tokens for cache in llm.pair.caches(0)]
        assert_plain(llm.pair, [*SYSTEM, *SECOND], finished.tokens)
    assert finished.statistics.cached_tokens == KEPT and max(read) < len(SECOND) + 8 + 128
    assert finished.tokens == expected.tokens and drafts == expected_drafts != []
    assert stored() == after_second


def test_a_draft_of_another_vocabulary_that_wakes_late_is_kept(model, tiny):
    """It reads the question in the same go as the system message."""
    with served(model, tiny, length=2, ctx=2048) as llm:
        answer(llm, SYSTEM, FIRST)
        system = llm.pair.caches(0)[1].own_text(SYSTEM)
    *_, draft = sorted(
        (file.read_header(path).tokens for path in stored()), key=SYSTEM[:KEPT].__ne__
    )
    assert (
        draft == system[: len(draft)] and len(draft) > len(system) - 160 and draft != SYSTEM[:KEPT]
    )


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_system_message_that_ends_with_the_date_is_kept_up_to_there(tmp_path, architecture):
    path = generated.target(architecture).write(tmp_path / "m.gguf")
    days = [[*SYSTEM, *text_of(60, seed=day)] for day in (11, 12, 13)]
    cached = [cached_after_restart(path, system) for system in days]
    assert cached == ([0, 300, 300] if architecture == "llama" else [0, 0, KEPT])


def test_a_file_serves_only_its_own_sender_weights_and_type_of_cache(model):
    assert [cached_after_restart(model, salt=salt) for salt in "aba"] == [0, 0, KEPT]
    assert cached_after_restart(model, salt="a", ctx=768, threads=2) == KEPT
    assert cached_after_restart(model, salt="a", kv_type="q8_0") == 0
    os.utime(model)
    assert cached_after_restart(model, salt="a") == 0
    assert os.name == "nt" or {path.stat().st_mode & 0o777 for path in stored()} == {0o600}


@pytest.mark.parametrize(
    "options", [{"salt": f"{UNKNOWN_SENDER}1"}, {"reuse_cache": False}, {"may_store": False}]
)
def test_some_requests_leave_nothing(model, options):
    with served(model, keeps_conversations=True) as llm:
        answer(llm, SYSTEM, FIRST, **options)
    assert not stored()


@pytest.mark.parametrize("slower", ["a short prefill", "the assumed disk"])
def test_nothing_is_written_where_a_prefill_is_faster(model, monkeypatch, slower):
    if slower == "a short prefill":
        monkeypatch.setattr(PrefillTime, "seconds_a_token", 0.003)
    else:
        monkeypatch.setattr(model_cache, "_ASSUMED_BYTES_A_SECOND", 1000)
    assert cached_after_restart(model) == 0 and not stored()


def test_a_disk_that_proves_slow_is_given_up_and_keeps_its_file(model, monkeypatch):
    cached_after_restart(model)
    monkeypatch.setattr(file, "_BLOCK", 4096)
    monkeypatch.setattr(model_cache, "read_copy", partial(file.read_copy, clock=count().__next__))
    assert cached_after_restart(model) == 0 and len(stored()) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:30],
        lambda data: data[:-1000],
        lambda data: data[:20] + b"\xff" * 40 + data[60:],
        lambda data: data[:-50] + bytes([data[-50] ^ 1]) + data[-49:],
    ],
)
def test_a_damaged_file_is_passed_over_and_written_again(model, damage):
    cached_after_restart(model)
    ((path, data),) = stored().items()
    path.write_bytes(damage(data))
    assert cached_after_restart(model) == 0 and stored() == {path: data}


def test_the_longest_unused_file_goes_and_so_does_what_a_kill_left(model):
    systems = [text_of(300, seed=seed) for seed in (5, 6, 7)]
    cached_after_restart(model, systems[0])
    ((_, data),) = stored().items()
    limit = int(2.5 * len(data))
    (prompt_cache_folder() / ".localspec-999999999-dead.tmp").write_bytes(data)
    cached = [cached_after_restart(model, systems[at], limit=limit) for at in (1, 0, 2, 0, 1)]
    assert cached == [0, KEPT, 0, KEPT, 0] and len(stored()) == 2

    cached_after_restart(model, limit=len(data) // 2, notices=(notices := Notices()))
    assert not stored() and "over --cache-disk" in notices.text


def test_a_full_disk_costs_one_notice_and_leaves_no_file(model, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with served(model, notices=(notices := Notices())) as llm:
        monkeypatch.setattr(os, "fsync", fail)
        assert [len(answer(llm, text_of(300, seed=s), FIRST).tokens) for s in (5, 6)] == [12, 12]
    assert notices.text.count("not cached on disk") == 1 and not stored()


def test_replies_wait_neither_for_a_write_nor_for_anothers_read(model, monkeypatch):
    def held(function):
        return lambda *asked: release.wait(60) and function(*asked)

    release = threading.Event()
    monkeypatch.setattr(disk, "write_copy", held(file.write_copy))
    monkeypatch.setattr(model_cache, "read_copy", held(file.read_copy))
    with served(model, parallel=3) as llm:
        assert answer(llm, SYSTEM, FIRST).tokens and not stored()
        release.set()
    release.clear()
    with served(model, parallel=3) as llm:
        asked = [submit(llm, [*SYSTEM, *it], system_tokens=300)[1] for it in (FIRST, SECOND)]
        assert answer(llm, [], SECOND).tokens and asked == [[], []]
        release.set()
        work(llm, lambda: all(map(has_ended, asked)))
    assert min(each[-1].statistics.cached_tokens for each in asked) == KEPT


@pytest.mark.parametrize("name", ["llama", "mtp", "gemma4"])
def test_conversations_are_kept_when_asked_and_replace_their_earlier_files(tmp_path, name):
    case, text = PAIRS[name](tmp_path), text_of(200, seed=8)
    for turn in range(3):
        with served(case.target, case.draft, length=2, keeps_conversations=True) as llm:
            finished = answer(llm, [], text)
            answer(llm, [], FIRST[:4], 1)  # It takes the slot.
            assert_plain(llm.pair, text, finished.tokens)
            llm.pair.slots[0].rewind(0)
        assert finished.statistics.cached_tokens >= (len(text) - 60 if turn else 0)
        text = [*text[:-4], *finished.tokens[:6], *text_of(40, seed=turn)]
    assert len(stored()) == 1 + (case.draft == case.target)


def test_an_idle_server_writes_its_conversation(model, monkeypatch):
    monkeypatch.setattr(keeper, "_QUIET_SECONDS", 0)
    with served(model, keeps_conversations=True) as llm:
        answer(llm, [], SYSTEM)
        llm.pair.slots[0].rewind(0)
    assert len(stored()) == 1
