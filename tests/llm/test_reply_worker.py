"""The worker's steps, counted one by one."""

from itertools import count

import pytest

from localspec.engine.events import Finished
from localspec.engine.loop import Engine
from localspec.engine.request import Request
from localspec.llm.jobs import Job
from localspec.models import generated
from localspec.pipeline.processor import PreparedRequest
from localspec.runtime.context import Slot
from localspec.selftest.steering import SAMPLING, text_of
from testkit.pairs import load_llm
from testkit.steering import assert_plain


@pytest.fixture
def worker(tmp_path):
    path = generated.target("llama").write(tmp_path / "m.gguf")
    with load_llm(path, "lookup", length=2, parallel=2, fit=False, threads=1) as loaded:
        loaded.slots.limit(2**30)
        yield loaded


def work(worker, until):
    while not until():
        worker.step()


def submit(worker, prompt, tokens=30):
    deliveries, request = [], Request(sampling=SAMPLING, max_tokens=tokens)
    job = Job(PreparedRequest(prompt, request), deliveries.append)
    worker.submit(job)
    return job, deliveries


def has_ended(deliveries):
    return bool(deliveries) and isinstance(deliveries[-1], Finished | Exception)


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
