"""A head's subset of the vocabulary, where the output layer is on a GPU."""

import pytest

from localspec.selftest.checks import MARGIN
from localspec.selftest.steering import text_of
from testkit.models.heads import errors_by_depth, load, watch
from testkit.models.subsets import (
    HEADS,
    in_subsets,
    mtp_with_a_large_vocabulary,
    planned_and_allocated,
    shrink_subsets,
)
from testkit.steering import drafter_of, reply


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mtp", {"parallel": 2}),
        ("mtp with tied embeddings", {"gpu_layers": 3}),
        ("mtp with a scaled layer of its own", {}),
        ("assistant", {}),
        ("eagle3", {"gpu_layers": 0}),
        ("eagle3", {}),
        ("dflash", {}),
    ],
    ids=str,
)
def test_a_head_changes_between_subset_and_whole_layer(tmp_path, monkeypatch, name, flags):
    shrink_subsets(monkeypatch, tolerated_misses=0.15)
    case, used = in_subsets(HEADS[name](tmp_path)), []
    with load(case, **flags) as pair:
        editor, watcher = drafter_of(pair)._head._context.editor, watch(pair)
        for prompt in (text_of(60, seed=1), text_of(9)):
            reply(pair, prompt, 5)
            used.append(editor.uses_subset[0])
    assert used == [False, True]
    assert max(errors_by_depth(case, watcher.seen).values()) < MARGIN


def test_the_plan_covers_a_heads_graph_and_tables(tmp_path):
    predicted, allocated = planned_and_allocated(mtp_with_a_large_vocabulary(tmp_path), parallel=2)
    assert 1 <= predicted / allocated <= 1.1
