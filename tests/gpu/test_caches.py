"""Prompts that a GPU takes from the disk, or from another slot."""

import pytest

from localspec.models import generated
from localspec.selftest.checks import MARGIN
from localspec.selftest.steering import text_of
from testkit.caches import answer, has_ended, served, slow_prefills, submit, work
from testkit.models import heads
from testkit.pairs import load_pair
from testkit.steering import assert_plain

SYSTEM, QUESTION = text_of(700), text_of(30, seed=1)


@pytest.fixture(params=["llama", "gemma4", "mtp"])
def files(request, tmp_path):
    if request.param == "mtp":
        return heads.mtp(tmp_path).target, "mtp"
    return generated.target(request.param).write(tmp_path / "m.gguf"), "lookup"


def test_a_seeded_reply_is_the_same_with_a_cache_from_the_disk(files, tmp_path, monkeypatch):
    slow_prefills(monkeypatch, tmp_path)
    replies = []
    for may_store in (False, True, True):
        with served(*files, length=3) as llm:
            replies.append(answer(llm, SYSTEM, QUESTION, 24, may_store=may_store))
    assert [reply.statistics.cached_tokens for reply in replies] == [0, 0, 512]
    assert replies[0].tokens == replies[1].tokens == replies[2].tokens


def test_siblings_share_a_prefill(files):
    prompts = [[*SYSTEM, *text_of(20, seed=seed)] for seed in (1, 2, 3)]
    with served(*files, length=2, parallel=3) as llm:
        replies = [submit(llm, prompt, 8)[1] for prompt in prompts]
        work(llm, lambda: all(map(has_ended, replies)))
    assert all(reply[-1].statistics.cached_tokens >= 512 for reply in replies[1:])
    with load_pair(files[0], gpu_layers=0, ctx=1024, fit=False) as on_cpu:
        assert_plain(on_cpu, prompts[-1], replies[-1][-1].tokens, MARGIN)
