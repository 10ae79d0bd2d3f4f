"""In real llama.cpp, a row's logits have the same bits however it is batched."""

import numpy as np
import pytest

from localspec.config import LoadConfig, Placement
from localspec.engine.decoder import prefill_all
from localspec.models import generated
from localspec.models.generated.targets import wide_shape
from localspec.models.gguf.shape import Cache, Experts, Recurrent
from localspec.runtime.batches.part import Part
from localspec.runtime.context import Context
from localspec.runtime.layout import Layout
from localspec.runtime.library.quantize import quantize
from localspec.runtime.model import Model
from localspec.selftest.steering import text_of
from testkit.kernel_driver import assert_same_bits

FULL, WINDOWED = Cache(2, 2, 64), Cache(2, 2, 64, window=24)
EXPERTS, STATE = Experts(6, 2, 256), Recurrent(3, 256, 64, 2, 4)


MODELS = {
    "dense": ("llama", "Q4_K_M", wide_shape(2, FULL)),
    "dense and tied": ("qwen3", "Q4_0", wide_shape(2, FULL, tied=True)),
    "ternary": ("llama", "TQ2_0", wide_shape(2, FULL)),
    "experts": ("qwen3moe", "IQ4_XS", wide_shape(2, FULL, experts=EXPERTS)),
    "ternary experts": ("qwen3moe", "TQ2_0", wide_shape(2, FULL, experts=EXPERTS)),
    "a window": ("gemma4", "Q5_K_M", wide_shape(4, FULL, WINDOWED)),
    "sinks": ("gpt-oss", "MXFP4_MOE", wide_shape(4, FULL, WINDOWED, experts=EXPERTS)),
    "latent attention": ("deepseek2", "Q8_0", wide_shape(1, Cache(1, 1, 576), experts=EXPERTS)),
    "hybrid": ("qwen35", "Q4_K_M", wide_shape(4, Cache(1, 2, 64), recurrent=STATE)),
    "hybrid with experts": (
        "qwen3next", "BF16",
        wide_shape(4, Cache(1, 2, 64), recurrent=STATE, experts=EXPERTS)
    ),
}  # fmt: skip
TEXT = text_of(200)


@pytest.fixture(scope="module", params=MODELS)
def path(request, tmp_path_factory):
    architecture, quant, sizes = MODELS[request.param]
    folder = tmp_path_factory.mktemp("invariance")
    source = generated.target(architecture, shape=sizes).write(folder / "source.gguf")
    quantize(source, folder / "m.gguf", quant, lambda done: None)
    return folder / "m.gguf"


def score(path, sizes, *, threads=1, kv_type="f16", mapped=False, slots=1):
    """Return the logits of TEXT in batches of these sizes, beside other texts in other slots."""
    model = Model([path], Placement(0), name="m", mapped=mapped)
    layout = Layout.choose(
        LoadConfig(ctx=512, kv_type=kv_type, parallel=slots), 128, on_gpu=False, together=True
    )
    context, rows = Context(model, layout, threads), []
    assert model.is_invariant
    *others, own = context.slots
    for slot in others:
        prefill_all(slot, text_of(37, seed=slot.index + 1))
    for size in sizes:
        parts = {}
        for slot in others:
            count = size if model.has_state else 1 + (size + slot.index) % 5
            parts[slot.index] = Part(text_of(count, seed=size), count)
        parts[own.index] = Part(TEXT[len(own.tokens) :][:size], size)
        rows.append(context.decode(parts)[-1].copy())
    context.close()
    model.close()
    return np.concatenate(rows)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0", "q4_0"])
def test_any_batch_any_threads_and_any_neighbours_give_the_bits_of_plain_steps(path, kv_type):
    plain, growing = score(path, [1] * 200, kv_type=kv_type), range(1, 17)
    assert np.isfinite(plain).all() and plain.std() > 0.1
    assert_same_bits(score(path, growing, kv_type=kv_type, threads=2), plain[:136])
    assert_same_bits(score(path, [128, 72], kv_type=kv_type, threads=5), plain)
    assert_same_bits(score(path, growing[::-1], kv_type=kv_type, threads=3, slots=3), plain[:136])


def test_weights_that_are_not_packed_give_the_same_bits(path):
    assert_same_bits(score(path, [40, 1, 4], mapped=True), score(path, [45]))


def test_published_weights_give_the_same_bits_too(smollm2):
    path = smollm2("135M", "Q4_0")
    assert_same_bits(score(path, range(1, 11), threads=2, slots=2), score(path, [1] * 55))
