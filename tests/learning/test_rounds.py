"""From kept replies to a head in use, on real llama.cpp and PyTorch."""

import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest

from localspec.drafters.kinds.eagle import eagle_title
from localspec.llm.pair import Pair
from localspec.models import generated
from localspec.models.gguf.local import open_model
from localspec.pipeline.request import ChatRequest
from localspec.store.learned import (
    HeadFolder,
    HeadVerdict,
    LearningProgress,
    kept_for_each_model,
    learned_folder,
)
from localspec.train.data.features import Features, stored_samples
from localspec.train.data.split import repeat_of, source_of
from localspec.train.head.export import export_head
from localspec.train.learning import background, dataset, learner, rounds
from localspec.train.learning.rounds import Rounds
from localspec.train.learning.training_round import TrainingRound
from localspec.train.optim.journal import Journal, place_in
from localspec.train.optim.trainer import Trainer
from testkit.clients.commands import posix_only, run_json
from testkit.clients.learning import PROMPTS, answer, learning_llm, learning_server, work_until
from testkit.clients.serving import wait_until
from testkit.models.variants import Eagle
from testkit.pairs import Notices, load_llm, planned
from testkit.surroundings.other_programs import place
from testkit.training import CPU, cached, initial_head, network_of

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
    return [it for it in alive if it.cmdline()[-1:] == [TrainingRound.__module__]]


def test_a_server_learns_for_its_owner_alone_and_forgets_when_told(target, monkeypatch):
    monkeypatch.setattr(dataset, "_FEWEST_PROMPTS", len(PROMPTS) + 2)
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
        wait_until(lambda: os.name == "nt" or trainer.nice() > os.nice(0))
        with server.pool.lease(server.pool.loader.default):
            wait_until(lambda: trainer.status() == psutil.STATUS_STOPPED)
        wait_until(lambda: llm.learner.status.activity == "up to date")
        assert llm.model.drafters == ("learned", "lookup") and llm.model.learned_gain > 1
        assert not trainers() and any("new head" in it for it in server.seen.switches)

        assert complete(server, LONG)[1].cached_tokens > 200
        no_history = {"authorization": "Bearer another of the owner's programs"}
        text, owners = complete(server, "An unseen question?", no_history, cache_prompt=False)
        assert text == before and owners.by_drafter["learned"][0] > 0
        text, guests = complete(server, "An unseen question?", cache_salt="guest")
        assert text == before and "learned" not in guests.by_drafter

        (kept,) = kept_for_each_model()
        kept.load()
        assert len(kept.replies) == len(PROMPTS) + 4
        samples = stored_samples(kept.latest_head.path)
        assert any(repeat_of(it.job) for it in samples) and any(it.held_out for it in samples)
        assert os.name == "nt" or not learned_folder().stat().st_mode & 0o077

        with learning_llm(target) as restarted:
            assert restarted.model.drafters == ("learned", "lookup")
            invented = len(list(learned_folder().glob("*/invented/*")))
            assert invented == sum(bool(repeat_of(it.job)) for it in samples)
            history = restarted.pair.lookup_texts.history
            assert len(history) > 32 * (len(PROMPTS) + invented) and history.index("") is None
        with load_llm(target, "auto", fit=False, threads=1, length=2) as without:
            assert without.model.drafters == ("lookup",)

        gain = llm.model.learned_gain
        (shown,) = run_json("learned", "--clear")["models"]
        assert (shown["replies"], shown["gain"]) == (len(kept.replies), gain)
        wait_until(lambda: llm.model.drafters == ("lookup",))
        assert not len(llm.pair.lookup_texts.history) and not learned_folder().exists()
        assert complete(server, "An unseen question?")[0] == before
        assert llm.learner.status.replies == 1


def test_a_server_rests_between_the_targets_batches_only_as_long_as_it_is_told(target, monkeypatch):
    monkeypatch.setattr(background.Throttle, "rest_after", lambda *_: 0.003)
    with learning_server(target) as server:
        rests, wait = [], server.pool._arrival.wait
        monkeypatch.setattr(server.pool._arrival, "wait", lambda it: rests.append(it) or wait(it))
        for prompt in PROMPTS:
            complete(server, prompt)
        wait_until(trainers)
    assert 0.003 in rests


def first_round(llm, monkeypatch):
    """Let the target write a round's features, and return what the child would be told."""
    specs = []

    def note(_, spec):
        specs.append(spec)
        yield 60

    for prompt in PROMPTS:
        answer(llm, prompt)
    monkeypatch.setattr(Rounds, "_train", note)
    work_until(llm.learner, lambda: specs)
    return specs[0]


def test_a_round_goes_on_from_its_last_step_and_only_a_head_that_wins_is_used(
    target, tmp_path, monkeypatch
):
    draft = shutil.copy(target, tmp_path / "draft.gguf")
    with learning_llm(target, draft, "lookup") as llm:
        spec, usual = first_round(llm, monkeypatch), llm.model.drafters
    folder, steps, write = HeadFolder(Path(spec.folder)), [], Journal.write
    held_out = {source_of(it.job) for it in stored_samples(folder.path) if it.held_out}
    assert spec.speedups.keys() == held_out

    def write_until_killed(journal, arrays, number, step):
        steps.append(step)
        if len(steps) == 4:
            raise KeyboardInterrupt
        write(journal, arrays, number, step)

    def drafters_after_a_round(**changes):
        TrainingRound(msgspec.structs.replace(spec, **changes)).run()
        with learning_llm(target, draft, "lookup") as llm:
            return llm.model.drafters

    monkeypatch.setattr(Journal, "write", write_until_killed)
    with pytest.raises(KeyboardInterrupt):
        TrainingRound(spec).run()
    assert place_in(folder.journal) == (1, 3) and not folder.progress().rounds
    assert drafters_after_a_round(speedups=dict.fromkeys(held_out, 100)) == usual
    assert steps[:6] == [1, 2, 3, 4, 4, 5] and not list(folder.path.glob("head-*"))
    assert drafters_after_a_round(speedups={}) == usual
    assert drafters_after_a_round(speedups=dict.fromkeys(held_out, 0.5)) == ("learned", "lookup")
    assert folder.progress().latest.head == 3
    # However slow the rivals once were, a head gets no credit for what plain steps or lookup do.
    assert 1.1 < folder.progress().latest.gain < 1.5
    drafters_after_a_round(has_lookup=True, head=3)
    assert folder.progress().latest.gain < 1.1

    # The tables of each round are the first one's, for the tokens that both have.
    latest = folder.head(folder.progress().latest.head)
    start, later = (open_model(it, as_draft=True) for it in (folder.start, latest))
    assert np.allclose(*(it.read_rows("output.weight") for it in (start, later)), atol=0.02)


def test_a_request_is_answered_while_a_new_head_is_read(target, monkeypatch):
    may_read, preload = threading.Event(), Pair.preload
    monkeypatch.setattr(Pair, "preload", lambda *given: may_read.wait(60) and preload(*given))
    with learning_llm(target) as llm:
        before = [answer(llm, prompt).tokens for prompt in PROMPTS]
        student = llm.learner._student
        Eagle().as_gguf().write(place(student.folder.head(1)))
        verdicts = {student.rivals: HeadVerdict(1, 1.5)}
        student.folder.note(LearningProgress(stalls=9, newest=2**62, verdicts=verdicts))
        work_until(llm.learner, lambda: llm.learner.holds_memory)
        assert answer(llm, PROMPTS[0]).tokens == before[0] and llm.model.drafters == ("lookup",)
        may_read.set()
        work_until(llm.learner, lambda: llm.model.learned_gain)
        assert (finished := answer(llm, "Another?")).statistics.by_drafter["learned"]
        assert answer(llm, PROMPTS[0]).tokens == before[0] and finished.tokens


def test_models_take_turns_and_share_one_bound_on_the_disk(target, tmp_path, monkeypatch):
    other = generated.target("llama", context=0.2).write(tmp_path / "other.gguf", "Q8_0")
    with learning_llm(target) as first, learning_llm(other) as second:
        features = Path(first_round(first, monkeypatch).folder) / "rows"
        for prompt in PROMPTS:
            answer(second, prompt)
        monkeypatch.setattr(learner, "_RETRY_SECONDS", 0)
        work_until(second.learner, lambda: "another localspec" in second.learner.status.activity)
        first.learner.release()
        monkeypatch.setattr(rounds, "_MOST_DISK", bound := features.stat().st_size * 0.7)
        work_until(second.learner, lambda: not features.exists())
        work_until(second.learner, lambda: second.learner._due > time.monotonic() + 30)
        (written,) = learned_folder().glob("*/*/rows")
        assert written != features and bound / 2 < written.stat().st_size <= bound
        assert first.learner.status.replies == len(PROMPTS)


def test_an_eagle_head_in_use_is_trained_on(target, tmp_path):
    features, head = cached(tmp_path / "features", target), tmp_path / "published.gguf"
    published = initial_head(tmp_path / "new.gguf", target, features, with_norms=False)
    network = network_of(published, target, features)
    list(Trainer(network, features, CPU, is_new=True).take_steps(features.samples, 0, 14))
    export_head(published, network.arrays(), head)
    with learning_llm(target, head, "lookup") as llm:
        for prompt in PROMPTS:
            answer(llm, prompt)
        work_until(llm.learner, lambda: llm.model.learned_gain)
        learned = llm.pair.learned.info.files
        assert llm.model.drafters == ("learned", "lookup") and llm.model.learned_gain > 1
        assert np.array_equal(*(it.read_rows("output.weight") for it in (learned, published)))
        assert eagle_title(learned) == eagle_title(published) == "EAGLE-3"
        llm.switch_drafts(["lookup"], 2)
        assert llm.model.drafters == ("lookup",) and llm.learner.status.replies == len(PROMPTS)


@pytest.mark.parametrize("architecture", ["qwen35", "gemma4"])
def test_a_target_that_cannot_rewind_invents_prompts_and_keeps_its_own_cache(
    architecture, tmp_path, monkeypatch
):
    path = generated.target(architecture, context=0.2).write(tmp_path / "target.gguf")
    with learning_llm(path) as llm:
        monkeypatch.setattr(llm.vocabulary, "ends_reply", lambda token: token == mark)
        (mark,) = llm.vocabulary.tokenize("??", parse_control=False)[-1:]
        folder = Path(first_round(llm, monkeypatch).folder)
        last = llm.processor.prepare(ChatRequest(prompt=PROMPTS[-1])).prompt
        assert llm.pair.slots[0].tokens[: len(last)] == list(last)
    features = Features(folder, 3 * llm.pair.target.shape.width)
    prompts = {0: set(), 1: set()}
    for sample in features.part(held_out=False):
        prompts[repeat_of(sample.job)].add(tuple(features.read(sample)["token"][: sample.first]))
    assert len(prompts[1] - prompts[0]) > 10 and {it[-1] for it in prompts[1]} == {mark}


def test_beside_an_mtp_head_only_lookup_learns(tmp_path):
    path = generated.target("qwen35", mtp_layers=1).write(tmp_path / "m.gguf")
    with learning_llm(path, "auto", reporter=(notices := Notices())) as llm:
        for prompt in PROMPTS:
            answer(llm, prompt)
        llm.learner._rounds.pause_until(0)
        assert llm.learner.work() > 0 and not llm.learner.holds_memory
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
        f"(child := BackgroundProcess({TrainingRound.__module__!r}, b'')).set_suspended(True)\n"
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
