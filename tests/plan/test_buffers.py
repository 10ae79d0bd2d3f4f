"""The formulas, against llama.cpp's dry run and against logs from real GPUs."""

from contextlib import closing
from dataclasses import replace

import msgspec
import pytest

from localspec.config import LoadConfig
from localspec.models.catalog.entries import load_catalog
from localspec.models.gguf.local import open_model
from localspec.models.gguf.weights import estimate_weights, weigh
from localspec.plan.memory.buffers import estimate_buffers
from localspec.reporting import MIB
from localspec.runtime.dry_run import DryRun
from localspec.runtime.layout import Layout
from testkit.accuracy import LOGS, SHAPES, memory_errors
from testkit.models.skeleton import architecture_of, write_skeleton

MODELS = {
    "llama-3.1-8b": "GQA",
    "qwen3-0.6b": "a declared head size",
    "qwen3-30b-a3b": "experts",
    "gpt-oss-20b": "experts and windows",
    "gemma-3-27b": "windows, in a pattern that the header leaves out",
    "gemma-4-26b-a4b": "windows with their own head size",
    "gemma-4-e4b": "shared layers",
    "qwen3.8-27b": "a hybrid",
    "qwen3-coder-next": "a hybrid with experts",
    "glm-4.7-flash": "MLA",
}
LAYOUTS = [
    *(
        Layout.choose(LoadConfig(ctx=context, kv_type=kv_type), 32, on_gpu=on_gpu)
        for context, kv_type in [(300, "f16"), (8192, "f16"), (5000, "q4_0"), (32768, "q8_0")]
        for on_gpu in (False, True)
    ),
    Layout(8192, "f16", 512, 32, sequences=3),
    Layout(8192, "f16", 512, 32, sequences=4, shared_cache=True),
    Layout.choose(LoadConfig(ctx=3000, kv_type="f16", parallel=4), 32, on_gpu=False, together=True),
    Layout.choose(LoadConfig(ctx=8192, kv_type="q8_0", parallel=8), 32, on_gpu=True, together=True),
    Layout.choose(LoadConfig(ctx=3000, kv_type="f16", parallel=4), 32, on_gpu=True),
]


@pytest.fixture(scope="module")
def dry_run():
    with closing(DryRun()) as child:
        yield child


@pytest.fixture(scope="module", params=MODELS)
def skeleton(request, tmp_path_factory):
    """(the shape that it was written from, the model)"""
    entry, shape = load_catalog().entries.get(request.param), SHAPES[request.param]
    path = tmp_path_factory.mktemp("skeleton") / f"{request.param}.gguf"
    architecture = architecture_of(entry) if entry else "deepseek2"
    return shape, open_model(write_skeleton(path, architecture, shape))


def test_a_header_gives_the_catalogs_shape(skeleton):
    shape, model = skeleton
    assert model.shape.billions == pytest.approx(shape.billions, rel=0.02)
    assert msgspec.structs.replace(model.shape, billions=shape.billions) == shape


def test_the_formulas_agree_with_the_dry_run(skeleton, dry_run):
    shape, model = skeleton
    layouts = LAYOUTS
    if model.header.architecture == "qwen35":  # Others ignore a request for snapshots.
        layouts = [*LAYOUTS, *(replace(LAYOUTS[at], snapshots=n) for at in (1, -3) for n in (3, 7))]
    for layout in layouts:
        real = dry_run.measure(model.name, model.shards, layout)
        formula = estimate_buffers(shape, layout, gpus=0)
        assert real.kv_cache > 0 and (real.recurrent_state > 0) == bool(shape.recurrent)
        assert formula.kv_cache == pytest.approx(real.kv_cache, abs=0.02 * MIB), layout
        assert formula.recurrent_state == pytest.approx(real.recurrent_state, abs=0.02 * MIB)
        assert 0 <= formula.compute - real.compute < (48 + 2 * layout.slots) * MIB, layout


def test_a_files_size_alone_places_the_weights_nearly_as_its_tensors_do(skeleton):
    _, model = skeleton
    real = weigh(model)
    assert real.total == sum(tensor.size for tensor in model.tensors)
    estimate = estimate_weights(model.shape, "Q8_0", real.total)
    assert estimate.total == real.total
    assert (estimate.inputs, estimate.tied) == (real.inputs, real.tied)
    assert 0.95 * sum(real.experts) <= sum(estimate.experts) <= sum(real.experts)


@pytest.mark.parametrize("log", LOGS, ids=lambda log: log["name"])
def test_sizes_agree_with_a_real_log(log):
    errors = memory_errors(log)
    assert abs(errors.pop("total", 0)) < 0.05
    assert max(map(abs, errors.values())) < 0.01
