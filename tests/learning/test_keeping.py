"""Whose replies --learn keeps, how many, and what the commands say of them."""

import json
import os
import sys
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from localspec.cli.app import app
from localspec.drafters.resolve import DraftAccess
from localspec.errors import LocalspecError
from localspec.llm.jobs import LoadedModel
from localspec.plan.learning import (
    SpareMemory,
    head_to_start_from,
    leaving_room_to_learn,
    teacher_plan,
)
from localspec.plan.planner import Planner
from localspec.plan.spare import with_longest_context
from localspec.reporting import GIB, Reporter
from localspec.store import learned
from localspec.store.learned import (
    HeadVerdict,
    KeptReplies,
    KeptReply,
    LearningProgress,
    learned_folder,
)
from localspec.train.learning import dataset
from localspec.train.learning.replay import Guesses, replayed_speedup
from localspec.train.optim.journal import Journal, place_in
from localspec.ui.live.meter import Meter
from testkit.clients.commands import Terminal, posix_only, run, run_json
from testkit.clients.in_process import InProcess
from testkit.clients.learning import PROMPTS, answer, learning_llm, learning_server
from testkit.clients.serving import Server
from testkit.models.variants import Eagle
from testkit.pairs import Notices
from testkit.plans import machine, plan_for
from testkit.surroundings.other_programs import place

QUICK = ("--threads", 1, "--draft-tokens", 2, "--max-tokens", 8)
NOT_KEPT = [
    ({"origin": "https://example.org"}, {}),
    ({"x-forwarded-for": "192.0.2.1"}, {}),
    ({}, {"cache_salt": "another"}),
    ({}, {"cache_prompt": False}),
]

FIRST_REPLY = """{"format": "localspec-kept-reply", "version": 1, "time": 1, "salt": "",
"prompt": [1], "reply": [2, 3], "held_out": true, "speedups": {"4150af9effac": 1.1}}"""
FIRST_PROGRESS = """{"format": "localspec-learned-head", "version": 1, "rounds": 3, "samples": 9,
"newest": 1, "acceptance": 0.5, "stalls": 1,
"verdicts": {"4150af9effac": {"head": 2, "gain": 1.25}}}"""
CLAUDE = """import json, os, urllib.request
body = {"model": "local", "max_tokens": 8, "messages": [{"role": "user", "content": "Hi"}]}
headers = {"x-api-key": os.environ["ANTHROPIC_AUTH_TOKEN"]}
url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))
"""


def reply(time, prompt=(1,), tokens=(2,), held_out=False):
    return KeptReply(time=time, salt="", prompt=[*prompt], reply=[*tokens], held_out=held_out)


def count_kept():
    return len(list(learned_folder().glob("*/replies/*.json")))


def test_only_the_owners_replies_are_kept_and_none_without_the_flag(target, monkeypatch):
    def post(server, headers=None, body=()):
        body = {"prompt": "Hi", "max_tokens": 4, **dict(body)}
        server.http.post("/v1/completions", json=body, headers=headers).raise_for_status()

    with InProcess(target) as server:
        post(server)
    assert not learned_folder().exists()
    with learning_server(target, origins=["https://example.org"]) as server:
        for headers, body in NOT_KEPT:
            post(server, headers, body)
        assert not learned_folder().exists()
        for headers in ({}, {"origin": server.url}, {"authorization": "Bearer any"}):
            post(server, headers)
        assert count_kept() == 3
        monkeypatch.setattr("localspec.server.transport.senders._own_user", lambda: "another")
        post(server)
        assert count_kept() == 3


def test_settings_turn_it_on_and_a_chat_uses_only_a_server_that_learns(target, home):
    ask = ["chat", target, "-p", "Hi", "--learn", "--json", *QUICK]
    with Server(target, *QUICK):
        said = run(*ask)
    assert "without --learn" in said.stderr and json.loads(said.stdout)["server"] is None
    (home / "serve.toml").write_text("learn = true")
    with Server(target, *QUICK) as server:
        assert run_json(*ask)["server"] == server.url
        (model,) = run_json("ps")["servers"][0]["models"]
        assert model["learning"]["replies"] == count_kept() == 2
        assert "learns: 2 replies kept, 0 rounds of training, no head yet" in run("ps").stdout


@pytest.mark.parametrize("flags", [["--draft", "none"], ["--draft-tokens", "0"], []])
def test_it_says_at_once_what_it_lacks(target, flags, monkeypatch, capsys):
    monkeypatch.setattr("localspec.train.plan.has_torch", lambda: bool(flags))
    words = ["chat", str(target), "-p", "Hi", "--learn", *flags]
    assert app(words, standalone_mode=False) == 1
    assert ("drafting is off" if flags else "--learn needs PyTorch") in capsys.readouterr().err


def test_a_chat_learns_while_it_waits_for_a_message(target):
    with learning_llm(target) as llm:
        for prompt in PROMPTS:
            answer(llm, prompt)
    with Terminal("chat", target, "--learn", *QUICK) as terminal:
        terminal.wait_until(lambda: list(learned_folder().glob("*/*/rows")))
        assert "tok/s" in terminal.enter("Hello")
        terminal.type_at_prompt("/exit\r")
        assert terminal.exit_status() == 0
    assert count_kept() == len(PROMPTS) + 1


def test_the_oldest_replies_go_and_a_damaged_one_is_passed_over(monkeypatch):
    monkeypatch.setattr(learned, "MOST_REPLIES_KEPT", 4)
    monkeypatch.setattr(learned, "MOST_TOKENS_KEPT", 20)
    kept = KeptReplies(learned_folder() / "a")
    for time in range(6):
        kept.add(reply(time), "a")
    assert count_kept() == 4
    kept.add(reply(6, tokens=[2] * 15), "a")
    first, *others = sorted(kept.folder.glob("replies/*"))
    first.write_bytes(first.read_bytes()[:-9])
    (again := KeptReplies(kept.folder)).load()
    assert len(others) == 2 and [it.time for it in again.replies] == [5, 6]


def test_no_reply_to_a_held_out_prompt_is_trained_on_and_long_texts_are_cut():
    replies = []
    for time in range(90):
        prompt = dataset.shortened([time % 30] * 20_000)
        replies.append(reply(time, prompt, [time] * 500, dataset.is_held_out(prompt, replies)))
    wanted = dataset.Dataset(replies, 10**9, "")
    jobs = list(wanted.jobs([], lambda token: False))
    held_out, training = (
        {it.case.prompt[0] for it in jobs if it.held_out is n} for n in (True, False)
    )
    assert len(held_out) >= 3 and len(training) > 20 and not held_out & training
    assert max(len(it.case.prompt) + it.case.room for it in jobs) < wanted.context <= 1280
    assert not dataset.replies_lacking(replies) and dataset.replies_lacking(replies[:11])

    stalled = LearningProgress(stalls=2, newest=85, verdicts={"lookup": HeadVerdict()})
    assert not dataset.has_news(replies, stalled, "lookup")
    assert dataset.has_news(replies, stalled, "a draft model")
    assert dataset.has_news(replies, msgspec.structs.replace(stalled, newest=70), "lookup")


def test_files_of_the_first_version_open_and_a_newer_one_is_not_written_over(target):
    with learning_llm(target) as llm:
        answer(llm, "Hi")
    (folder,) = learned_folder().iterdir()
    for path in folder.glob("replies/*"):
        path.write_text(FIRST_REPLY)
    Eagle().as_gguf().write(place(folder / "new" / "head-2.gguf"))
    (record := folder / "new" / "progress.json").write_text(FIRST_PROGRESS)
    with learning_llm(target) as llm:
        assert (llm.model.drafters, llm.model.learned_gain) == (("learned", "lookup"), 1.25)
        assert llm.pair.lookup_texts.history.index("").tokens[:3].tolist() == [1, 2, 3]
    (folder / "new" / "head-2.gguf").write_bytes(b"GGUF")
    with learning_llm(target, reporter=(notices := Notices())) as llm:
        assert llm.model.drafters == ("lookup",) and "without the learned head" in notices.text
    record.write_text(FIRST_PROGRESS.replace('"version": 1', '"version": 2'))
    with pytest.raises(LocalspecError, match="from a newer localspec"):
        learning_llm(target)
    assert count_kept() == 1 and run_json("learned", "--clear")["models"][0]["replies"] == 1
    assert not learned_folder().exists()


@posix_only
def test_launch_keeps_its_tools_replies(target, tmp_path, monkeypatch):
    (tool := place(tmp_path / "bin" / "claude")).write_text(f"#!{sys.executable} -S\n{CLAUDE}")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tool.parent), prepend=os.pathsep)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    said = run("launch", "claude", target, "--learn", "--ctx", 512, *QUICK)
    assert count_kept() == 1, said.stderr


def test_a_damaged_journal_begins_again(tmp_path):
    path, initial = tmp_path / "journal.npy", {"a": np.ones((2, 3), "f4"), "b": np.ones(2, "f4")}
    Journal(path, initial).write({name: 2 * it for name, it in initial.items()}, 3, 7)
    assert place_in(path) == (3, 7) and Journal(path, initial).arrays()["a"].sum() == 12
    path.write_bytes(path.read_bytes()[:-4])
    assert Journal(path, initial).arrays()["a"].sum() == 6 and place_in(path) == (0, 0)


def guesses(are_right, confidences, shape=900):
    are_right, confidences = (np.resize(it, shape) for it in (are_right, confidences))
    return Guesses(are_right.astype(int), confidences, are_right)


def test_a_replay_counts_costs_and_cannot_foresee_a_miss():
    free, dear = [1.0] * 9, [1.0 + 0.6 * rows for rows in range(9)]
    silent, perfect = guesses(False, 0.0), guesses(True, 1.0, (4, 900))
    assert replayed_speedup(free, silent, perfect) == 9
    assert replayed_speedup(free, silent, perfect, 0.05) == pytest.approx(
        9 / (1 + 0.05 * (8 + 0.4 * 9))
    )
    assert replayed_speedup(dear, silent, perfect, 0.5) == 1
    assert replayed_speedup(dear, guesses([False, True], 0.5)) == 1
    assert replayed_speedup(dear, guesses([True, False], [0.99, 0.1])) == pytest.approx(2 / 1.6)


def test_further_prompts_break_off_within_the_users_last_turn():
    prompt = [*range(10, 20), 0, *range(20, 40), 0, 7, 8]
    replies = [reply(1, prompt), reply(2, [5] * 40)]
    _, _, *further = dataset.Dataset(replies, 10**9, "").jobs([], lambda token: token == 0)
    turns, raw = ([it.case for it in further if it.case.prompt[0] == n] for n in (10, 5))
    assert all(it.ending == [0, 7, 8] and 11 < len(it.prompt) < 31 for it in turns)
    assert len({len(it.prompt) for it in turns}) > 5
    assert raw and all(len(it.prompt) == 40 and not (it.ending or it.reply) for it in raw)


def test_a_plan_leaves_room_for_a_teacher_that_shrinks_to_it(hub):
    planner, plan = Planner(), plan_for(machine(12, ram=32), "qwen3-8b:Q4_K_M", "lookup")
    plan = plan.with_config(ctx=8192)
    asked, learning = replace(plan.config, ctx=32768), plan.with_config(learn=True)
    contexts = [
        with_longest_context(planner, leaving_room_to_learn(it, planner), asked).config.ctx
        for it in (plan, learning)
    ]
    assert 8192 < contexts[1] < contexts[0]
    spare = SpareMemory.of(plan, planner.footprint(plan.with_config(ctx=contexts[1])))
    slots = [teacher_plan(plan, 1024, 25_000, it) for it in (spare, SpareMemory(GIB, GIB))]
    assert slots[0].config.parallel > slots[1].config.parallel > 1
    assert teacher_plan(plan, 1024, 25_000, SpareMemory(0, GIB)) is None


def test_a_published_head_is_the_start_even_if_it_does_not_draft(hub):
    plans = (plan_for(machine(24), it, "lookup") for it in ("gpt-oss-20b", "qwen3-8b"))
    published, none = (head_to_start_from(it, DraftAccess.CATALOG, Reporter()) for it in plans)
    assert "eagle3-gpt-oss-20b" in published.name and none is None


def test_the_meter_says_what_was_gained():
    meter = Meter(LoadedModel("big", "CPU", 512, ("learned", "lookup"), 1.32), color=False)
    assert "learned +32% (est.)" in meter.lines(80, tinted=False)[-1].plain
