"""The worker's steps, counted one by one."""

from itertools import count

import pytest

from localspec.engine.events import Finished, Step
from localspec.engine.loop import Engine
from localspec.engine.request import Request
from localspec.llm.jobs import Job
from localspec.models import generated
from localspec.pipeline.processor import PreparedRequest
from localspec.runtime.context import Slot
from localspec.selftest.steering import SAMPLING, text_of
from localspec.server.reply_worker import ReplyWorker
from testkit.pairs import load_pair
from testkit.steering import assert_plain


@pytest.fixture
def pair(tmp_path):
    path = generated.target("llama").write(tmp_path / "m.gguf")
    with load_pair(path, "lookup", length=2, parallel=2, fit=False, threads=1) as loaded:
        yield loaded


def worker_of(pair):
    (worker := ReplyWorker(pair, None)).limit_cache(2**30)
    return worker


def work(worker, until):
    while not until():
        worker.step()


def submit(worker, prompt, tokens=30):
    deliveries, request = [], Request(sampling=SAMPLING, max_tokens=tokens)
    job = Job(PreparedRequest(prompt, request), deliveries.append)
    worker.submit(job)
    return job, deliveries


def has_ended(deliveries):
    return bool(deliveries) and not isinstance(deliveries[-1], Step)


@pytest.mark.parametrize("prompt_length", [10, 480], ids=["decode", "prefill"])
def test_a_cancelled_request_frees_its_slot_within_a_step(pair, prompt_length):
    worker, turns, loads = worker_of(pair), count(), []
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
    assert loads[1:5] == [(2, 1), (2, 1), (1, 1), (2, 0)]
    assert its[-1].reason == "interrupted"
    assert_plain(pair, text_of(9), staying[-1].tokens)
    assert_plain(pair, text_of(20, seed=1), queued[-1].tokens)


def test_a_step_that_fails_costs_only_the_requests_in_it(pair, monkeypatch):
    decode, calls = pair.context.decode, count()

    def failing_once(*arguments):
        logits = decode(*arguments)
        if next(calls) == 4:
            raise MemoryError
        return logits

    monkeypatch.setattr(pair.context, "decode", failing_once)
    worker = worker_of(pair)
    first, second, later = (submit(worker, text_of(20, seed=seed))[1] for seed in (0, 1, 0))
    work(worker, lambda: has_ended(later))
    assert first[-1].status == second[-1].status == 500
    assert isinstance(later[-1], Finished)
    assert_plain(pair, text_of(20), later[-1].tokens)


@pytest.mark.parametrize("failing", [(Slot, "copy"), (Slot, "restore"), (Engine, "begin")])
def test_a_failure_while_a_slot_is_assigned_costs_only_that_request(pair, monkeypatch, failing):
    def fail(*_):
        raise MemoryError

    def answer(seed):
        _, deliveries = submit(worker, text_of(100, seed=seed))
        work(worker, lambda: has_ended(deliveries))
        return deliveries[-1]

    worker = worker_of(pair)
    for seed in range(3):  # The first text ends up in the prompt cache.
        answer(seed)
    with monkeypatch.context() as patch:
        patch.setattr(*failing, fail)
        assert [answer(0).status, worker.load.busy] == [500, 0]
    later = [submit(worker, text_of(100, seed=seed))[1] for seed in (0, 1)]
    work(worker, lambda: all(map(has_ended, later)))
    for seed, deliveries in enumerate(later):
        assert_plain(pair, text_of(100, seed=seed), deliveries[-1].tokens)
