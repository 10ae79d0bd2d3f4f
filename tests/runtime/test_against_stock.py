"""Whole models give nearly the same logits on our kernels as on ggml's own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from localspec.models import generated
from localspec.models.generated.targets import wide_shape
from localspec.models.gguf.shape import Cache, Experts, Recurrent
from localspec.runtime.library import kernels
from localspec.selftest.steering import text_of
from testkit.models.skeleton import write_skeleton
from testkit.models.weight_types import WEIGHT_TYPES
from testkit.pairs import logits_of

CACHE = Cache(2, 2, 64)
# A long batch keeps ggml's own nodes, and in a short one they join our runs.
BATCHES = [text_of(40), [7], [8, 9, 10]]


@pytest.fixture(scope="module")
def relative_error():
    """The stock kernels run in a child, which takes its environment from its first job."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(kernels.VARIABLE, kernels.STOCK)
            assert pool.submit(kernels.in_use).result().name == kernels.STOCK

        def measure(path):
            ours, stock = logits_of(path, BATCHES), pool.submit(logits_of, path, BATCHES).result()
            return np.max((ours - stock).std(-1) / stock.std(-1))

        yield measure


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_every_weight_type(relative_error, tmp_path, weight_type):
    """The two round their inputs to 8 bits in different groups. A misread weight errs by 1."""
    path = write_skeleton(
        tmp_path / "m.gguf", "llama", wide_shape(2, CACHE), weight_type=weight_type
    )
    assert 0 < relative_error(path) < 0.08


@pytest.mark.parametrize("architecture", ["qwen35", "qwen3next"])
def test_gated_delta_net_and_experts(relative_error, tmp_path, architecture):
    experts = Experts(6, 6, 256) if architecture == "qwen3next" else None
    sizes = wide_shape(4, Cache(1, 2, 64), recurrent=Recurrent(3, 512, 128, 2, 4), experts=experts)
    path = generated.target(architecture, shape=sizes).write(tmp_path / "m.gguf")
    assert 0 < relative_error(path) < 0.005
