"""From kept replies to a head in use, on real llama.cpp and PyTorch."""

import os
import subprocess
import sys
from dataclasses import replace

import msgspec
import numpy as np
import psutil
import pytest

from localspec.models import generated
from localspec.models.gguf.local import open_model
from localspec.store.learned import kept_for_each_model, learned_folder
from localspec.train.data.features import stored_samples
from localspec.train.learning.lesson import Lesson
from localspec.train.optim.journal import Journal, place_in
from testkit.clients.commands import posix_only, run_json
from testkit.clients.learning import PROMPTS, answer, learning_llm, learning_server, work_until
from testkit.clients.serving import wait_until
from testkit.models.variants import Eagle
from testkit.pairs import Notices, load_llm, planned

pytestmark = pytest.mark.usefixtures("quick")
LONG = "A long prompt, whose cache is worth keeping. " * 6


def complete(server, prompt, headers=None, **body):
    body |= {"prompt": prompt, "temperature": 0, "max_tokens": 32}
    text = server.http.post("/v1/completions", json=body, headers=headers).json()["choices"][0]
    served = wait_until(lambda: server.seen.requests and server.seen.requests.pop())
    return text["text"], served.finished[0].statistics


def trainers():
    children = psutil.Process().children()
    alive = [it for it in children if it.status() != psutil.STATUS_ZOMBIE]
    return [it for it in alive if it.cmdline()[-1:] == [Lesson.__module__]]


def test_a_server_learns_for_its_owner_alone_and_forgets_when_told(target):
    with learning_server(target) as server:
        (llm,) = (it.worker for it in server.pool.residents.values())
        before, _ = complete(server, "An unseen question?", cache_prompt=False)
        complete(server, LONG)
        complete(server, "Another's secret", cache_salt="guest")
        for prompt in PROMPTS:
            complete(server, prompt)
        complete(server, LONG)
        complete(server, "A side request moves the long prompt to RAM.")
        (trainer,) = wait_until(trainers)
        assert os.name == "nt" or trainer.nice() > os.nice(0)
        with server.pool.lease(server.pool.loader.default):
            wait_until(lambda: trainer.status() == psutil.STATUS_STOPPED)
        wait_until(lambda: llm.learner.status.activity == "up to date")
        assert llm.model.drafters == ("learned", "lookup") and llm.model.learned_gain > 1
        assert not trainers() and any("new head" in it for it in server.seen.switches)

        assert complete(server, LONG)[1].cached_tokens > 200
        text, owners = complete(server, "An unseen question?", cache_prompt=False)
        assert text == before and owners.by_drafter["learned"][0] > 0
        text, guests = complete(server, "An unseen question?", cache_salt="guest")
        assert text == before and "learned" not in guests.by_drafter

        (kept,) = kept_for_each_model()
        kept.load()
        assert len(kept.replies) == len(PROMPTS) + 4
        samples = stored_samples(kept.latest_course.folder)
        assert len(samples) > 2 * len(PROMPTS) and any(it.held_out for it in samples)
        assert os.name == "nt" or not learned_folder().stat().st_mode & 0o077

        with learning_llm(target) as restarted:
            assert restarted.model.drafters == ("learned", "lookup")
            assert len(restarted.pair.lookup_texts.history) > 32 * len(PROMPTS)
        with load_llm(target, "auto", fit=False, threads=1, length=2) as without:
            assert without.model.drafters == ("lookup",)

        gain = llm.model.learned_gain
        (shown,) = run_json("learned", "--clear")["models"]
        assert (shown["replies"], shown["gain"]) == (len(kept.replies), gain)
        wait_until(lambda: llm.model.drafters == ("lookup",))
        assert not len(llm.pair.lookup_texts.history) and not learned_folder().exists()
        assert complete(server, "An unseen question?")[0] == before
        assert llm.learner.status.replies == 1


def test_a_lesson_goes_on_from_its_last_step_and_a_head_that_loses_is_not_used(target, monkeypatch):
    with learning_llm(target) as llm:
        for prompt in PROMPTS:
            answer(llm, prompt)
        orders = []

        def note(order):
            orders.append(order)
            yield 60

        monkeypatch.setattr(llm.learner, "_train", note)
        work_until(llm.learner, lambda: orders)
        course = llm.learner._course
    steps, write = [], Journal.write

    def write_until_killed(journal, arrays, lesson, step):
        steps.append(step)
        if len(steps) == 4:
            raise KeyboardInterrupt
        write(journal, arrays, lesson, step)

    monkeypatch.setattr(Journal, "write", write_until_killed)
    with pytest.raises(KeyboardInterrupt):
        Lesson(orders[0]).run()
    assert place_in(course.journal) == (1, 3) and not course.progress().lessons
    Lesson(msgspec.structs.replace(orders[0], rival_speedup=100)).run()
    assert steps[:6] == [1, 2, 3, 4, 4, 5]
    progress = course.progress()
    assert (progress.lessons, progress.head, progress.gain) == (1, 0, None) and progress.accepted
    assert not list(course.folder.glob("head-*"))

    # The tables of each lesson are the first one's, for the tokens that both have.
    start, later = (
        open_model(course.folder / name, as_draft=True) for name in ("start.gguf", "lesson.gguf")
    )
    assert np.allclose(*(it.read_rows("output.weight") for it in (start, later)), atol=0.02)


def test_an_eagle_head_in_use_is_trained_on(target, tmp_path):
    head = Eagle(scored=250).as_gguf().write(tmp_path / "published.gguf")
    with learning_llm(target, head, "lookup") as llm:
        for prompt in PROMPTS:
            answer(llm, prompt)
        work_until(llm.learner, lambda: llm.learner.status.lessons)
        learned = llm.pair.learned.info.files
        assert llm.model.drafters == ("learned", "lookup") and llm.model.learned_gain > 1
        assert np.array_equal(
            learned.read_vector("d2t"), open_model(head, as_draft=True).read_vector("d2t")
        )
        llm.switch_drafts(["lookup"], 2)
        assert llm.model.drafters == ("lookup",) and llm.learner.status.replies == len(PROMPTS)


def test_beside_an_mtp_head_only_lookup_learns(tmp_path):
    path = generated.target("qwen35", mtp_layers=1).write(tmp_path / "m.gguf")
    with learning_llm(path, "auto", reporter=(notices := Notices())) as llm:
        for prompt in PROMPTS:
            answer(llm, prompt)
        llm.learner._quiet_at = 0
        assert not llm.learner.work() and not llm.learner.holds_memory
        assert "cannot beat the MTP head" in notices.text
        assert not list(learned_folder().glob("*/*/index"))
    with learning_llm(path, "auto") as llm:
        assert llm.model.drafters == ("mtp", "lookup") and len(llm.pair.lookup_texts.history)


def test_without_spare_memory_nothing_is_trained_and_replies_go_on(target):
    machine = replace(planned(target, fit=False, threads=1).machine, ram=1000)
    with learning_llm(target, machine=machine) as llm:
        replies = [answer(llm, prompt).tokens for prompt in PROMPTS]
        work_until(llm.learner, lambda: "Too little memory" in llm.learner.status.activity)
        assert "Training has stopped" in llm.learner.take_notices()[0]
        assert answer(llm, PROMPTS[0]).tokens == replies[0]


@posix_only
def test_a_suspended_trainer_does_not_outlive_a_parent_that_is_killed():
    script = (
        "from localspec.train.learning.background import BackgroundProcess\n"
        "(child := BackgroundProcess('localspec.train.learning.lesson', b'')).set_suspended(True)\n"
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children()
        wait_until(lambda: psutil.STATUS_STOPPED in [it.status() for it in children])
        parent.kill()
    for child in children:
        wait_until(lambda it=child: not it.is_running() or it.status() == psutil.STATUS_ZOMBIE)
