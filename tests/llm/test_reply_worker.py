"""The worker's steps, counted one by one."""

from itertools import count

import pytest

from localspec.engine.events import Finished
from localspec.engine.loop import Engine
from localspec.models import generated
from localspec.runtime.context import Context, Slot
from localspec.selftest.steering import text_of
from testkit.caches import has_ended, submit, work
from testkit.models import heads
from testkit.pairs import load_llm
from testkit.steering import assert_plain


@pytest.fixture
def worker(tmp_path):
    path = generated.target("llama").write(tmp_path / "m.gguf")
    with load_llm(path, "lookup", length=2, parallel=2, fit=False, threads=1) as loaded:
        loaded.slots.limit(2**30)
        yield loaded


@pytest.mark.parametrize("prompt_length", [10, 480], ids=["decode", "prefill"])
def test_a_cancelled_request_frees_its_slot_within_a_step(worker, prompt_length):
    turns, loads = count(), []
    (leaving, its), (_, staying) = (
        submit(worker, text_of(prompt_length)),
        submit(worker, text_of(9)),
    )
    _, queued = submit(worker, text_of(20, seed=1))

    def until():
        leaving.cancelled = next(turns) >= 2
        loads.append((worker.load.busy, worker.load.waiting))
        return has_ended(staying) and has_ended(queued)

    work(worker, until)
    assert loads[1:5] == [(2, 1), (2, 1), (2, 0), (2, 0)]
    assert its[-1].reason == "interrupted"
    assert_plain(worker.pair, text_of(9), staying[-1].tokens)
    assert_plain(worker.pair, text_of(20, seed=1), queued[-1].tokens)


def test_a_step_that_fails_costs_only_the_requests_in_it(worker, monkeypatch):
    decode, calls = worker.pair.scheduler.decode, count()

    def failing_once(*arguments):
        logits = decode(*arguments)
        if next(calls) == 4:
            raise MemoryError
        return logits

    monkeypatch.setattr(worker.pair.scheduler, "decode", failing_once)
    first, second, later = (submit(worker, text_of(20, seed=seed))[1] for seed in (0, 1, 0))
    work(worker, lambda: has_ended(later))
    assert type(first[-1]) is type(second[-1]) is MemoryError
    assert isinstance(later[-1], Finished)
    assert_plain(worker.pair, text_of(20), later[-1].tokens)


@pytest.mark.parametrize("failing", [(Slot, "copy"), (Slot, "restore"), (Engine, "begin")])
def test_a_failure_while_a_slot_is_assigned_costs_only_that_request(worker, monkeypatch, failing):
    def fail(*_):
        raise MemoryError

    def answer(seed):
        _, deliveries = submit(worker, text_of(100, seed=seed))
        work(worker, lambda: has_ended(deliveries))
        return deliveries[-1]

    for seed in range(3):  # The first text ends up in the prompt cache.
        answer(seed)
    with monkeypatch.context() as patch:
        patch.setattr(*failing, fail)
        assert [type(answer(0)), worker.load.busy] == [MemoryError, 0]
    later = [submit(worker, text_of(100, seed=seed))[1] for seed in (0, 1)]
    work(worker, lambda: all(map(has_ended, later)))
    for seed, deliveries in enumerate(later):
        assert_plain(worker.pair, text_of(100, seed=seed), deliveries[-1].tokens)


def count_rows(monkeypatch, pair):
    """Return a list that gets the rows of each of the target's batches."""
    rows, decode = [], Context.decode

    def counting(context, parts, *rest):
        if context is pair.context:
            rows.append(sum(part.rows for part in parts.values()))
        return decode(context, parts, *rest)

    monkeypatch.setattr(Context, "decode", counting)
    return rows


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("kind", ["llama", "qwen35", "qwen3next", "gemma4", "mtp"])
def test_siblings_read_their_prefix_once(tmp_path, kind, slots):
    """No system message marks where they part, and the first is under way when the others come."""
    if kind == "mtp":
        path, draft = heads.mtp(tmp_path).target, "mtp"
    else:
        path = draft = generated.target(kind).write(tmp_path / "m.gguf")
    prompts = [[*text_of(333), *text_of(20, seed=seed)] for seed in range(1, 5)]
    with load_llm(path, draft, length=2, parallel=slots, threads=1) as llm:
        replies = [submit(llm, prompts[0], 8)[1]]
        llm.step()
        replies += [submit(llm, prompt, 8)[1] for prompt in prompts[1:]]
        work(llm, lambda: all(map(has_ended, replies)))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_plain(llm.pair, prompt, reply[-1].tokens)
    assert [reply[-1].statistics.cached_tokens for reply in replies] == [0, 333, 333, 333]


def test_a_sibling_goes_on_alone_if_the_first_is_cancelled_or_is_a_stranger(worker):
    first, _ = submit(worker, text_of(400))
    _, sibling = submit(worker, [*text_of(390), 7, 8])
    for _ in range(3):
        worker.step()
    assert not sibling
    first.cancelled = True
    work(worker, lambda: has_ended(sibling))
    assert sibling[-1].statistics.cached_tokens == 256

    replies = [submit(worker, text_of(400, seed=1), salt=salt)[1] for salt in ("a", "b")]
    worker.step()
    assert all(replies)
    work(worker, lambda: all(map(has_ended, replies)))
    assert [reply[-1].statistics.cached_tokens for reply in replies] == [0, 0]


@pytest.mark.parametrize("company", ["none", "a reply", "another model", "another prefill"])
def test_a_prefill_is_cut_short_only_while_others_wait(worker, monkeypatch, company):
    """On this clock a row takes 20 ms, and a whole batch would take 2.56 s."""
    rows, steps = count_rows(monkeypatch, worker.pair), []
    for engine in worker.pair.engines:
        engine.clock = lambda: 0.02 * (sum(rows) + len(steps))
    worker.has_company = company == "another model"
    if company in ("a reply", "another prefill"):
        submit(worker, text_of(9 if company == "a reply" else 400, seed=1), 400)
    _, reply = submit(worker, text_of(400), 1)
    while not has_ended(reply):
        before = sum(rows)
        worker.step()
        steps.append(sum(rows) - before)
    assert max(steps) == 128 if company == "none" else 30 <= max(steps) <= 50
    assert (len(steps) > 30) == (company in ("a reply", "another model"))  # They get time too.
    assert_plain(worker.pair, text_of(400), reply[-1].tokens)
