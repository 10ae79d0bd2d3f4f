"""Replies that are written together give the states and odds that each would give alone."""

import numpy as np
import pytest

from localspec.engine.decoder import prefill_all
from localspec.messages.case import Case
from localspec.messages.conversation import Message
from localspec.models import generated
from localspec.models.generated.heads import TAPS
from localspec.train.data.features import unpacked
from localspec.train.data.split import TeacherJob
from testkit.models import reference
from testkit.pairs import load_pair
from testkit.training import jobs_for, written


@pytest.fixture
def target(tmp_path):
    return generated.target("llama").write(tmp_path / "target.gguf")


def assert_true_to_the_target(target, stored):
    with load_pair(target, fit=False, threads=1) as pair:
        slot = pair.slots[0]
        for _, rows, first in stored:
            tokens = rows["token"].tolist()
            expected = reference.target_states(target, tokens, TAPS)
            assert np.abs(unpacked(rows["states"]) - expected).max() < 0.02 * np.abs(expected).max()
            for place in (first, len(rows) - 1):
                slot.rewind(0)
                prefill_all(slot, tokens[:place])
                odds = np.exp(slot.decode([tokens[place]], 1)[0].astype(float))
                odds /= odds.sum()
                assert rows["odds"][place] == pytest.approx(np.sort(odds)[:-17:-1], abs=0.02)
                assert odds[rows["ids"][place, 0]] == pytest.approx(odds.max(), abs=0.02)


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "qwen3next", "gemma4", "gpt-oss"])
def test_states_and_odds_are_those_of_each_text(tmp_path, architecture):
    target = generated.target(architecture).write(tmp_path / "target.gguf")
    jobs = [job._replace(scores_prompt=job.number % 3 == 2) for job in jobs_for(9)]
    # Prompts that leave little room end their replies early, so slots fall out of step.
    jobs[1] = jobs[1]._replace(case=Case("prompts", ("x" * 215,)))
    stored = written(target, jobs)
    assert sorted(job.number for job, _, _ in stored) == list(range(9))
    assert all((first < 30) == job.scores_prompt for job, _, first in stored)
    assert_true_to_the_target(target, stored)


def test_held_out_replies_are_greedy_and_the_others_differ_by_job(target):
    case = Case("prompts", ("Hello",))
    stored = written(target, [TeacherJob(number, case, number == 0, False) for number in range(4)])
    assert len({rows["token"].tobytes() for _, rows, _ in stored}) == 4
    for job, rows, first in stored:
        is_greedy = np.array_equal(rows["token"][first + 1 :], rows["ids"][first:-1, 0])
        assert is_greedy == job.held_out


def test_a_later_turn_follows_the_targets_own_reply(target):
    jobs = [TeacherJob(0, Case("prompts", ("One", "Two")), False, False)]
    (_, one, one_first), (job, two, two_first) = stored = written(target, jobs)
    question, answer = job.case.history
    assert (question.content, answer.role, job.case.turns) == ("One", "assistant", ("Two",))
    assert answer.content and two_first > len(one)
    assert np.array_equal(two["token"][:one_first], one["token"][:one_first])
    assert_true_to_the_target(target, stored)


def test_old_turns_give_way_and_a_prompt_that_cannot_fit_is_left_out(target):
    old = (Message("user", "x" * 300), Message("assistant", "y"))
    kept = (Message("system", "s" * 40), Message("user", "u" * 40), Message("assistant", "a"))
    huge = TeacherJob(0, Case("p", ("x" * 300,)), False, False)
    long = TeacherJob(1, Case("p", ("q",), (kept[0], *old, *kept[1:])), False, False)
    ((job, rows, first),) = written(target, [huge, long])
    ((_, expected, _),) = written(target, [long._replace(case=Case("p", ("q",), kept))])
    assert job.number == 1
    assert np.array_equal(rows["token"][:first], expected["token"][:first])


def test_work_that_is_cut_short_keeps_the_replies_so_far(target):
    stored = written(target, jobs_for(9), batches=15)
    assert len(stored) == 4
    assert all(0 < len(rows) - first < 15 for _, rows, first in stored)
    assert_true_to_the_target(target, stored)
