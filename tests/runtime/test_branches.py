"""A branch must score, and then be remembered, as if its text had been decoded alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.models.generated.tokenizer import TOKENS
from localspec.models.gguf.shape import Cache, Shape
from localspec.runtime.batches.tree import Tree
from testkit.models.skeleton import write_skeleton
from testkit.pairs import home_at, load_pair

tokens = st.integers(3, len(TOKENS) - 1)
steps = st.fixed_dictionaries(
    {
        "stem": st.lists(tokens, min_size=1, max_size=3),
        "tree": st.lists(st.tuples(st.integers(0, 4), tokens), max_size=9),  # rows back, and token
        "taken": st.integers(0, 9),
        "back": st.sampled_from([None, 0, 0, 1, 3, 12]),
    }
)


def write(folder, architecture, *caches):
    layers = sum(cache.layers for cache in caches)
    shape = Shape(1, layers, 64, 2, len(TOKENS), 2048, caches, feed_forward=64)
    return write_skeleton(folder / "m.gguf", architecture, shape, random_weights=True)


@pytest.fixture(scope="module", params=["f16", "q8_0"])
def contexts(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("branches")
    path = write(folder, "llama", Cache(3, 2, 32))
    with (
        home_at(folder),
        load_pair(path, kv_type=request.param) as tested,
        load_pair(path, kv_type=request.param) as reference,
    ):
        yield tested.slots[0], reference.slots[0]


@given(st.lists(steps, min_size=1, max_size=8))
def test_every_row_equals_its_text_decoded_alone(contexts, steps):
    context, reference = contexts
    context.rewind(0)
    text = []
    for step in steps:
        texts, paths, parents = [[*text, *step["stem"]]], [[]], []
        for back, token in step["tree"]:
            parent = max(0, len(parents) - back)
            if Tree([*parents, parent]).branches <= context.max_branches:
                parents.append(parent)
                texts.append([*texts[parent], token])
                paths.append([*paths[parent], len(parents)])
        rows = [*step["stem"], *(each[-1] for each in texts[1:])]
        logits = context.decode(rows, len(texts), parents)
        for row, alone in zip(logits, texts, strict=True):
            reference.rewind(0)
            expected = reference.decode(alone, 1)[0]
            np.testing.assert_array_equal(row, expected)
        context.commit(paths[taken := step["taken"] % len(paths)])
        text = texts[taken]
        if step["back"] is not None:
            text = text[: max(0, len(text) - step["back"])]
            context.rewind(len(text))
        assert context.tokens == text


def test_branches_leave_no_cells_behind(contexts):
    context, _ = contexts
    context.rewind(0)
    while (length := len(context.tokens)) + 10 <= context.capacity:
        context.decode(range(5, 15), 10, [0, 0, 0, 0, 0, 2, 3, 4, 5])
        context.commit([2 + length % 4, 6 + length % 4][: length % 3])
    context.decode([5] * (context.capacity - length), 1)
    assert len(context.tokens) == context.capacity


def test_a_sliding_window_has_no_branches(tmp_path):
    path = write(tmp_path, "gemma3", Cache(1, 2, 32), Cache(5, 2, 32, window=64))
    with load_pair(path) as pair, pytest.raises(ValueError, match="cannot decode the tree"):
        pair.slots[0].decode([5, 6, 7], 3, [0, 0])
