"""Loading and switching, on llama.cpp with tiny models."""

import json
import subprocess
import sys

import pytest

from localspec.engine.spec_decode.drafter_state import DrafterStats
from localspec.models.generated.tokenizer import TOKENS
from localspec.runtime.library.threads import ThreadPool
from localspec.runtime.model import Model
from localspec.sampling import Sampling
from testkit.models.tiny import write_tiny_model
from testkit.pairs import Notices, chat_prompt, home_at, load_pair, switch
from testkit.scripted import Outcome

SEEDED = Sampling(seed=4)


def reply(pair, question="Hello", tokens=60):
    return Outcome(pair.engine, chat_prompt(pair, question), SEEDED, max_tokens=tokens)


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    with home_at(tmp_path_factory.mktemp("home")), load_pair(tiny) as pair:
        return reply(pair).tokens


def test_a_draft_with_other_ids_and_padding_works_through_the_map(tiny, plain, tmp_path):
    tokens = [*TOKENS[:3], *reversed(TOKENS[3:]), *(f"[PAD{n}]" for n in range(200))]
    tokens[tokens.index("~")] = "<differs>"
    with load_pair(
        tiny, write_tiny_model(tmp_path / "draft.gguf", tokens=tokens), length=4
    ) as pair:
        outcome = reply(pair)
        assert outcome.tokens == plain
        assert outcome.statistics.acceptance_rate > 0.95
        assert reply(pair, "A token that the draft lacks: ~").statistics.drafted > 0


def test_a_target_with_more_tokens_than_its_draft(tiny, tmp_path):
    padded = write_tiny_model(
        tmp_path / "t.gguf", tokens=[*TOKENS, *(f"[PAD{n}]" for n in range(200))]
    )
    with load_pair(padded, tiny, length=4) as pair:
        outcome = Outcome(pair.engine, [1, 400, 100], SEEDED, max_tokens=30)
        switch(pair, "none")
        assert outcome.tokens == Outcome(pair.engine, [1, 400, 100], SEEDED, max_tokens=30).tokens
        assert outcome.statistics.accepted > 0


def test_switching_keeps_the_target_and_its_cache(tiny, plain):
    with load_pair(tiny) as pair:
        context, prompt = pair.engine.target, chat_prompt(pair, "Hello")
        reply(pair)
        switch(pair, tiny, "lookup")
        outcome = reply(pair)
        assert pair.engine.target is context
        assert (outcome.tokens, outcome.statistics.cached_tokens) == (plain, len(prompt) - 1)


def test_a_draft_on_a_cpu_is_expected_to_slow_with_depth(tiny):
    with load_pair(tiny, tiny, gpu_layers=0) as pair:
        (state,) = pair.engine.policy._states
        assert (
            state.drafter.propose_cost(4000).first_seconds
            > 2 * state.drafter.propose_cost(0).first_seconds
        )


def test_a_draft_with_a_shorter_context_stops_there(tiny, plain, tmp_path):
    short = write_tiny_model(tmp_path / "short.gguf", metadata={"context_length": 48})
    notices = Notices()
    with load_pair(tiny, short, length=3, reporter=notices) as pair:
        outcome = reply(pair)
    assert outcome.tokens == plain
    assert outcome.steps[1].drafted and not outcome.steps[-2].drafted
    assert "only in the first 48 tokens" in notices.text


def test_a_split_model_reads_as_the_whole_one(plain, tmp_path):
    first = write_tiny_model(tmp_path / "split.gguf", shard_tensors=5)
    with load_pair(first.with_name("split-00002-of-00003.gguf")) as pair:
        assert reply(pair).tokens == plain


def test_a_model_that_is_all_recurrent_can_be_a_target_or_a_draft(tiny, tmp_path):
    mamba = write_tiny_model(tmp_path / "mamba.gguf", architecture="mamba")
    for target, draft in ((mamba, tiny), (tiny, mamba)):
        with load_pair(target, draft, length=3) as pair:
            reply(pair, "Something else")
            drafted = reply(pair)
            switch(pair, "none")
            assert reply(pair).tokens == drafted.tokens
        assert drafted.statistics.accepted < drafted.statistics.drafted


@pytest.mark.parametrize("kv_type", ["q8_0", "q4_0"])
def test_a_quantized_cache_runs(tiny, kv_type):
    with load_pair(tiny, tiny, length=3, kv_type=kv_type) as pair:
        assert reply(pair).statistics.acceptance_rate > 0.7


def test_calibration_is_kept_until_the_settings_change(tiny):
    def calibrates(**settings):
        with load_pair(tiny, tiny, "lookup", **settings) as pair:
            return pair.calibration.profiling_seconds > 0

    assert [calibrates(threads=1), calibrates(threads=1), calibrates(threads=2)] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    "damage", ["", "[1", None, {}, [], {"0": []}, {"0": [[1, -1, 0]]}, {"acceptance": 3}]
)
def test_damaged_calibration_is_measured_again(tiny, plain, home, damage):
    with load_pair(tiny, tiny, "lookup"):
        pass
    for file in (home / "calibration").iterdir():
        document = json.loads(file.read_text()) | {"measured": damage}
        file.write_text(damage if isinstance(damage, str) else json.dumps(document))
    with load_pair(tiny, tiny, "lookup") as pair:
        assert pair.calibration.profiling_seconds > 0
        assert reply(pair).tokens == plain


def test_a_record_stored_without_branches_opens_whole():
    stored = {"acceptance": [(7.0, 9.0)] * 16, "probe_seconds": 0.5}
    fresh = DrafterStats().to_json()
    assert DrafterStats.from_json(stored).to_json() == fresh | stored != fresh


def test_the_old_draft_is_freed_before_the_new_one_loads(tiny, plain, tmp_path, monkeypatch):
    other = write_tiny_model(tmp_path / "other.gguf", metadata={"context_length": 900})
    events, load, close = [], Model.__init__, Model.close

    def loading(model, *arguments, **options):
        events.append(f"load {options['name']}")
        if len(events) > 3:
            raise KeyboardInterrupt
        load(model, *arguments, **options)

    with load_pair(tiny, tiny) as pair:
        monkeypatch.setattr(Model, "__init__", loading)
        monkeypatch.setattr(Model, "close", lambda m: [events.append(f"free {m.name}"), close(m)])
        pair.switch([str(other)], 3)
        assert events == ["free tiny", "load other"]
        with pytest.raises(KeyboardInterrupt):
            pair.switch([str(tiny)], 3)
        assert pair.drafter_names == () and reply(pair).tokens == plain


def test_a_draft_that_splits_text_differently_gives_the_plain_reply(smollm2, tiny):
    """The tiny model knows only bytes, and the other has merged them into words.

    At 16 bits, the rounding of the stock kernels does not change these replies either.
    """
    real, question = smollm2("135M", "F16"), "Écris 12345 en toutes lettres.\n"
    for target, draft in ((real, tiny), (tiny, real)):
        with load_pair(target) as alone:
            expected = reply(alone, question).tokens
        with load_pair(target, draft, length=3) as pair:
            outcome = reply(pair, question)
            cache = pair.caches(0)[1].slot
            read = b"".join(map(cache.context.model.vocabulary.piece, cache.tokens))
        assert question.encode() in read and outcome.statistics.drafted > 0
        assert outcome.tokens == expected


def test_a_target_and_its_drafter_share_one_pool_of_threads(tiny, plain, monkeypatch):
    pools, attach = [], ThreadPool.attach
    monkeypatch.setattr(
        ThreadPool, "attach", lambda pool, context: pools.append(pool) or attach(pool, context)
    )
    with load_pair(tiny, tiny, length=3, threads=2) as pair:
        assert reply(pair).tokens == plain
    assert len(pools) == 2 and pools[0] is pools[1]


def test_a_pair_that_is_left_open_is_freed_at_exit(tiny):
    script = (
        "import logging, sys; from localspec.api import load\n"
        "pair = load(sys.argv[1], draft='none'); logging.basicConfig(level=logging.DEBUG)"
    )
    result = subprocess.run([sys.executable, "-c", script, tiny], capture_output=True, text=True)
    assert result.returncode == 0 and "~llama_context" in result.stderr
