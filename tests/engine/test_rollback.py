"""Taking back wrong proposals in real llama.cpp, for each kind of cache."""

import pytest

from localspec.engine.spec_decode.policy import FixedPolicy
from localspec.models import generated
from localspec.runtime.saved_state import Checkpoint
from localspec.selftest.steering import text_of
from testkit.pairs import load_pair
from testkit.steering import Spoiling, assert_plain, drafter_of, reply

ARCHITECTURES = ("llama", "qwen35", "qwen3next", "gemma4", "gpt-oss")
PAST_THE_CACHE = 300  # tokens. With a window of 24, llama.cpp allots 256 cells.


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    return {name: generated.target(name).write(folder / f"{name}.gguf") for name in ARCHITECTURES}


@pytest.fixture
def restores(monkeypatch):
    """The context of each checkpoint that is restored."""
    contexts, restore = [], Checkpoint.restore

    def counting(checkpoint, context, sequence):
        contexts.append(context)
        return restore(checkpoint, context, sequence)

    monkeypatch.setattr(Checkpoint, "restore", counting)
    return contexts


def own_draft(path, length, spoiled):
    """Load a model as its own draft, and make the `spoiled` share of the proposals wrong."""
    pair = load_pair(path, path, length=length, ctx=1024, fit=False, threads=1)
    pair.engine.policy = FixedPolicy(length, None, [Spoiling(drafter_of(pair), spoiled)])
    return pair


@pytest.mark.parametrize(
    ("share", "least", "most"), [(0, 0.9, 1), (0.25, 0.2, 0.7), (1, 0, 0.01)], ids=str
)
@pytest.mark.parametrize(
    ("architecture", "length"), [*((name, 4) for name in ARCHITECTURES), ("qwen35", 10)]
)
def test_two_turns_equal_plain_decoding(targets, architecture, length, share, least, most):
    """The draft is the target itself, so it has to roll back the same kind of cache."""
    with own_draft(targets[architecture], length, spoiled=share) as pair:
        prompt = text_of(60)
        first = reply(pair, prompt, PAST_THE_CACHE)
        # As after reasoning, the history leaves out the prompt's ending and most of the reply.
        later = [*prompt[:-4], *first.tokens[-30:], *text_of(20, seed=1)]
        second = reply(pair, later, 60)
        assert_plain(pair, prompt, first.tokens)
        assert_plain(pair, later, second.tokens)
    assert second.statistics.cached_tokens in (52, 56)
    for outcome in (first, second):
        assert least <= outcome.statistics.acceptance_rate <= most


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_turn_that_keeps_the_whole_reply_reads_only_what_is_new(targets, architecture):
    with own_draft(targets[architecture], 4, spoiled=0.25) as pair:
        history = [*text_of(40), *reply(pair, text_of(40), 50).tokens]
        later = [*history, *text_of(20, seed=1)]
        second = reply(pair, later, 20)
        again = reply(pair, later, 20)
        unrelated = reply(pair, text_of(30, seed=2), 20)
        assert_plain(pair, later, again.tokens)
        assert_plain(pair, later, second.tokens)
        assert_plain(pair, text_of(30, seed=2), unrelated.tokens)
    assert second.statistics.cached_tokens >= len(history) - 14  # the last batch, at worst
    assert again.statistics.cached_tokens >= len(later) - 8


@pytest.mark.parametrize(
    ("architecture", "length", "max_rollback_rows", "needs_checkpoints"),
    [("qwen35", 4, 5, False), ("qwen35", 10, 8, True), ("qwen3next", 4, 1, True)],
)
def test_checkpoints_serve_only_where_snapshots_do_not(
    targets, restores, architecture, length, max_rollback_rows, needs_checkpoints
):
    with own_draft(targets[architecture], length, spoiled=0.5) as pair:
        restores.clear()
        reply(pair, text_of(30), 40)
        assert pair.slots[0].max_rollback_rows == max_rollback_rows
        assert (pair.context.handle in restores) == needs_checkpoints


def test_a_checkpoint_that_fails_costs_only_time(targets, monkeypatch):
    monkeypatch.setattr(Checkpoint, "restore", lambda *_: False)
    with own_draft(targets["qwen3next"], 3, spoiled=0.25) as pair:
        assert_plain(pair, text_of(150), reply(pair, text_of(150), 30).tokens)


@pytest.mark.parametrize("length", [None, 9])
@pytest.mark.parametrize("architecture", ARCHITECTURES[1:])
def test_lookup_keeps_the_answer_to_the_end_of_the_context(targets, architecture, length):
    with load_pair(targets[architecture], "lookup", length=length, ctx=256, threads=1) as pair:
        prompt = text_of(40)
        prompt += [*reply(pair, prompt, 60).tokens, *prompt]
        outcome = reply(pair, prompt, 500)
        assert_plain(pair, prompt, outcome.tokens)
    assert len(prompt) + len(outcome.tokens) == 256
    assert length is None or outcome.statistics.drafted > 100


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_batch_that_was_cut_off_by_an_interrupt_is_taken_back(targets, architecture):
    with own_draft(targets[architecture], 3, spoiled=0) as pair:
        prompt = [*text_of(20), *reply(pair, text_of(20), 5).tokens, 9]
        pair.slots[0].decode(text_of(12), 0)
        del pair.slots[0].tokens[-12:]
        assert_plain(pair, prompt, reply(pair, prompt, 10).tokens)
