"""Whatever is derived from a file notices a change to its attention alone."""

import os
import shutil

import pytest

from localspec.engine.request import Request
from localspec.errors import LocalspecError
from localspec.llm.chat_caches import restore_caches, save_caches
from localspec.llm.pair import Pair
from localspec.models import generated
from localspec.models.gguf.digest import digest_of
from localspec.models.gguf.local import open_model
from localspec.models.library.own_heads import TrainedHead, register, trained_heads
from localspec.reporting import Reporter
from localspec.store import calibration
from testkit.caches import slow_prefills
from testkit.models.variants import Eagle, change_attention
from testkit.pairs import load_pair

PROMPT = list(range(5, 105))


@pytest.fixture
def target(tmp_path):
    return generated.target("llama").write(tmp_path / "target.gguf")


def test_a_saved_cache_is_restored_only_for_the_same_weights(target, tmp_path, monkeypatch):
    slow_prefills(monkeypatch, tmp_path)

    def restored(path):
        with load_pair(path, "none") as pair:
            return restore_caches(pair, tmp_path / "caches/a", [*PROMPT, 5], Reporter())

    with load_pair(target, "none") as pair:
        list(pair.engine.generate(PROMPT, Request(max_tokens=1)))
        save_caches(pair, tmp_path / "caches/a", PROMPT, Reporter())
    assert restored(target)
    assert not restored(change_attention(shutil.copy2(target, tmp_path / "other.gguf")))
    assert not restored(change_attention(target))


def test_a_plan_is_not_loaded_on_other_weights(target):
    with load_pair(target, "none") as pair:
        plan = pair.plan
    change_attention(target)
    with pytest.raises(LocalspecError, match="changed while"):
        Pair(plan, Reporter())


def test_acceptance_is_measured_again_and_timings_are_not(target, monkeypatch):
    def read_acceptance():
        subjects, load = [], calibration.load
        with monkeypatch.context() as patch:
            patch.setattr(calibration, "load", lambda it, how: subjects.append(it) or load(it, how))
            with load_pair(target, "lookup") as pair:
                assert not pair.calibration.profiling_seconds
        return any(each.startswith("guesses") for each in subjects)

    with load_pair(target, "lookup"):
        pass
    assert read_acceptance()
    change_attention(target)
    assert not read_acceptance()


def test_a_trained_head_follows_its_targets_weights_and_they_are_hashed_once(
    target, tmp_path, monkeypatch
):
    head = open_model(Eagle().as_gguf().write(tmp_path / "head.gguf"), as_draft=True)
    model = open_model(target)
    known = head.reference, head.header.fingerprint, model.reference, model.header.fingerprint
    digests = {"digest": digest_of(head, Reporter()), "target_digest": digest_of(model, Reporter())}
    register(TrainedHead(*known, **digests))
    with monkeypatch.context() as patch:
        patch.delattr("localspec.models.gguf.digest.hashlib")
        assert trained_heads(open_model(target), Reporter())
    os.utime(moved := target.rename(tmp_path / "moved.gguf"))
    assert trained_heads(open_model(moved), Reporter())
    assert not trained_heads(open_model(change_attention(moved)), Reporter())
