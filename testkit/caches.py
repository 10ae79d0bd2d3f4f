"""Making a tiny model's prompts worth a cache on disk, and asking a worker for replies."""

import os
from contextlib import contextmanager

from localspec.engine.events import Finished
from localspec.engine.request import Request
from localspec.llm.caches.disk import DiskCache
from localspec.llm.jobs import Job
from localspec.pipeline.processor import PreparedRequest
from localspec.reporting import GIB
from localspec.runtime.batches.prefill_time import PrefillTime
from localspec.selftest.steering import SAMPLING
from testkit.pairs import Notices, load_llm

_PATCH = f"from {PrefillTime.__module__} import PrefillTime\nPrefillTime.seconds_a_token = 0.05"


def slow_prefills(monkeypatch, folder):
    """Here and in every command that a test starts, a token is said to take 50 ms."""
    monkeypatch.setattr(PrefillTime, "seconds_a_token", 0.05)
    (folder / "sitecustomize.py").write_text(_PATCH)
    root = os.path.dirname(os.path.dirname(__file__))  # noqa: PTH120
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{root}", prepend=os.pathsep)


@contextmanager
def served(path, *drafts, limit=GIB, keeps_conversations=False, notices=None, **flags):
    """This is one run of a server's model. Its writes are done when the block ends."""
    notices, flags = notices or Notices(), {"fit": False, "threads": 1, "ctx": 1024} | flags
    disk = DiskCache(limit, notices.notice, keeps_conversations=keeps_conversations)
    with disk.open(notices), load_llm(path, *drafts, disk=disk, **flags) as llm:
        yield llm


def submit(worker, prompt, tokens=30, salt="", sampling=SAMPLING, **prepared):
    deliveries, request = [], Request(sampling=sampling, max_tokens=tokens, cache_salt=salt)
    job = Job(PreparedRequest(prompt, request, **prepared), deliveries.append)
    worker.submit(job)
    return job, deliveries


def has_ended(deliveries):
    return bool(deliveries) and isinstance(deliveries[-1], Finished | Exception)


def work(worker, until):
    while not until():
        worker.step()


def answer(worker, system, question, tokens=12, **options):
    prompt = [*system, *question]
    _, deliveries = submit(worker, prompt, tokens, system_tokens=len(system), **options)
    work(worker, lambda: has_ended(deliveries))
    return deliveries[-1]
