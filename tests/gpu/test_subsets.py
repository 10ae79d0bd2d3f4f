"""A head's subset of the vocabulary, where the output layer is on a GPU."""

import pytest

from localspec.selftest.checks import MARGIN
from testkit.models.heads import two_turns
from testkit.models.subsets import (
    HEADS,
    in_subsets,
    mtp_with_a_large_vocabulary,
    planned_and_allocated,
    shrink_subsets,
)


@pytest.mark.parametrize("name", HEADS)
def test_a_subsets_shortlist_is_that_of_those_rows(tmp_path, monkeypatch, name):
    shrink_subsets(monkeypatch)
    errors = two_turns(in_subsets(HEADS[name](tmp_path)), MARGIN)
    assert set(errors) == {1, 2, 3} and max(errors.values()) < MARGIN


@pytest.mark.parametrize("flags", [{"gpu_layers": 3}, {"gpu_layers": 0}, {"parallel": 2}], ids=str)
@pytest.mark.parametrize("name", ["mtp", "dflash"])
def test_a_head_changes_between_subset_and_whole_layer(tmp_path, monkeypatch, name, flags):
    shrink_subsets(monkeypatch, tolerated_misses=0.3)
    errors = two_turns(in_subsets(HEADS[name](tmp_path)), MARGIN, **flags)
    assert max(errors.values()) < MARGIN


def test_the_plan_covers_a_heads_graph_and_tables(tmp_path):
    predicted, allocated = planned_and_allocated(mtp_with_a_large_vocabulary(tmp_path), parallel=2)
    assert 1 <= predicted / allocated <= 1.1
