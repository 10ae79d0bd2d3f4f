"""Sliding windows and experts, on tiny models of real architectures."""

import numpy as np
import psutil
import pytest

from localspec.engine.decoder import prefill_all
from localspec.models.generated.tokenizer import TOKENS
from localspec.models.gguf.shape import Cache, Experts, Shape
from localspec.runtime.library import native
from localspec.sampling import Sampling
from testkit.models.skeleton import write_skeleton
from testkit.pairs import load_pair, switch
from testkit.scripted import Outcome

TEXT = [10 + (n * n) % 200 for n in range(900)]


def write(folder, architecture, layers, *caches, **more):
    shape = Shape(1, layers, 64, 2, len(TOKENS), 2048, caches, feed_forward=64, **more)
    return write_skeleton(folder / "m.gguf", architecture, shape, random_weights=True)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    caches = Cache(1, 2, 32), Cache(5, 2, 32, window=64)
    return write(tmp_path_factory.mktemp("windowed"), "gemma3", 6, *caches)


def logits_after(context, tokens):
    prefill_all(context, tokens[len(context.tokens) : -1])
    return context.decode(tokens[-1:], 1).copy()


@pytest.mark.parametrize(("length", "kept"), [(899, 899), (780, 780), (600, 0), (30, 0)])
def test_a_window_moves_back_a_little_or_is_read_again(windowed, length, kept):
    with load_pair(windowed, ctx=2048) as pair:
        context, text = pair.engine.target, [*TEXT[:length], 7]
        expected = logits_after(context, text)
        context.rewind(0)
        prefill_all(context, TEXT)
        context.rewind(length)
        assert len(context.tokens) == kept
        np.testing.assert_array_equal(logits_after(context, text), expected)


def test_a_windowed_draft_follows_a_text_that_changes_far_back(windowed):
    def reply(prompt):
        return Outcome(pair.engine, prompt, Sampling(temperature=0), max_tokens=300)

    with load_pair(windowed, windowed, length=5, ctx=2048) as pair:
        reply(TEXT)
        drafted = reply([*TEXT[:400], 7])
        switch(pair, "none")
        assert drafted.tokens == reply([*TEXT[:400], 7]).tokens
    assert drafted.statistics.drafted > 100
    # Only proposals beyond the end token, in the last step, go to waste.
    assert drafted.statistics.drafted - drafted.statistics.accepted < 5


def test_the_experts_of_just_the_first_layers_go_to_the_cpu(tmp_path):
    path = write(tmp_path, "qwen3moe", 12, Cache(12, 2, 32), experts=Experts(4, 2, 32))
    with native.captured_log() as log, load_pair(path, cpu_experts=2) as pair:
        assert np.isfinite(logits_after(pair.engine.target, TEXT[:20])).all()
    moved = {line.split()[1] for line in log if "overridden to CPU" in line}
    parts = ("gate", "up", "down")
    assert moved == {f"blk.{n}.ffn_{part}_exps.weight" for n in (0, 1) for part in parts}
    # llama.cpp packs them only if it is given the CPU buffer type of its own copy of ggml.
    libraries = {each.path for each in psutil.Process().memory_maps() if "ggml-base" in each.path}
    assert len(libraries) == 1
