"""A branch must score, and then be remembered, as if its text had been decoded alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.models.generated.tokenizer import TOKENS
from localspec.models.gguf.shape import Cache, Shape
from testkit.models.skeleton import write_skeleton
from testkit.pairs import home_at, load_pair

tokens = st.integers(3, len(TOKENS) - 1)
steps = st.fixed_dictionaries(
    {
        "batch": st.lists(tokens, min_size=1, max_size=6),
        "branches": st.lists(st.tuples(st.integers(0, 5), tokens), max_size=4),
        "taken": st.integers(0, 5),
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
        batch = step["batch"]
        branches = [(len(text) + 1 + at % len(batch), token) for at, token in step["branches"]]
        logits = context.decode(batch, len(batch), branches)
        text += batch
        texts = [text[:end] for end in range(len(text) - len(batch) + 1, len(text) + 1)]
        texts += [[*text[:position], token] for position, token in branches]
        for row, alone in zip(logits, texts, strict=True):
            reference.rewind(0)
            expected = reference.decode(alone, 1)[0]
            np.testing.assert_array_equal(row, expected)
        if step["taken"] < len(branches):
            context.take_branch(step["taken"])
            text = texts[len(batch) + step["taken"]]
        if step["back"] is not None:
            text = text[: max(0, len(text) - step["back"])]
            context.rewind(len(text))
        assert context.tokens == text


def test_branches_leave_no_cells_behind(contexts):
    context, _ = contexts
    context.rewind(0)
    while (length := len(context.tokens)) + 6 <= context.capacity:
        context.decode([5, 6], 2, [(length + 1, token) for token in (7, 8, 9, 10)])
        context.take_branch(length % 4)
    context.decode([5] * (context.capacity - length), 1)
    assert len(context.tokens) == context.capacity


def test_a_sliding_window_has_no_branches(tmp_path):
    path = write(tmp_path, "gemma3", Cache(1, 2, 32), Cache(5, 2, 32, window=64))
    with load_pair(path) as pair, pytest.raises(ValueError, match="cannot decode the branches"):
        pair.slots[0].decode([5, 6], 2, [(1, 7)])
