"""The choice between a cache of experts and plain offloading."""

from dataclasses import replace

import pytest

from localspec.llm import expert_timing
from localspec.llm.pair import Pair
from localspec.models import generated
from localspec.models.generated.targets import wide_shape
from localspec.models.gguf.shape import Cache, Experts
from localspec.plan import spare
from localspec.plan.hardware.detect import detect
from localspec.plan.memory.sizer import BufferSizer
from localspec.plan.planner import Planner
from localspec.plan.prepare import prepare
from localspec.reporting import MIB
from localspec.runtime.library import native
from localspec.selftest.steering import text_of
from testkit.pairs import Notices
from testkit.plans import parse_flags
from testkit.steering import reply


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """It is for a GPU that has room for about half of the experts."""
    if detect().unified:
        pytest.skip("with unified memory, no expert has to be uploaded")
    monkeypatch.setattr(spare, "_SMALLEST_EXPERT_CACHE", MIB)
    monkeypatch.setattr(expert_timing, "_TOKENS", 24)
    shape = wide_shape(4, Cache(4, 1, 64), experts=Experts(32, 2, 256))
    path = str(generated.target("qwen3moe", shape=shape).write(tmp_path / "m.gguf", "Q8_0"))
    asked, here = parse_flags("lookup", ctx=512, kv_type="f16"), detect()
    with BufferSizer() as sizer:
        whole = Planner(sizer).footprint(prepare(path, *asked, Notices(), here)).total
    small = replace(here, gpus=(replace(here.gpus[0], free=whole - 6 * MIB),))
    return prepare(path, *asked, Notices(), small)


@pytest.mark.parametrize(
    ("seconds", "share"),
    [([1, 0.99, 1.2, 1.3], None), ([1, 0.7, 0.69, 0.9], 0.0), ([1, 0.9, 0.6, 0.7], 0.5)],
)
def test_the_faster_placement_is_timed_once_and_kept(plan, monkeypatch, seconds, share):
    """Each trial really runs, and then is said to have taken a given time."""
    said, time_text = iter(seconds), expert_timing._time_text
    monkeypatch.setattr(expert_timing, "_time_text", lambda *it: time_text(*it) and next(said))
    assert 0 < plan.config.cpu_experts < 4 == plan.with_cached_experts.cpu_experts
    replies = []
    for is_first in (True, False):
        with native.captured_log() as log, Pair(plan, notices := Notices()) as pair:
            assert ("the speed of plain offloading" in notices.text) == is_first
            assert (bool(pair.config.expert_cache), pair.config.expert_cpu_share) == (
                share is not None,
                share or 0,
            )
            replies.append(reply(pair, text_of(20), 16).tokens)
    assert any("llama_moe_cache" in line for line in log) == (share is not None)
    assert replies[0] == replies[1]
