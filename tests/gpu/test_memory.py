"""A GPU's memory: what is predicted, what happens without enough, and what is left at exit."""

import subprocess
import sys
from dataclasses import replace

import msgspec
import pytest

from localspec.llm.pair import Pair
from localspec.models.catalog.entries import load_catalog
from localspec.models.gguf.shape import Cache, Experts, Shape
from localspec.plan.hardware.detect import detect
from localspec.plan.prepare import footprint_of, prepare
from localspec.reporting import MIB
from testkit import generated
from testkit.commands import error_of
from testkit.devices import predicted_and_allocated
from testkit.pairs import Notices
from testkit.plans import parse_flags
from testkit.skeleton import architecture_of, write_skeleton

FEW_EXPERTS = Experts(count=4, used=4, feed_forward=768)  # to load in 2 GiB


def skeleton(name, folder):
    entry = load_catalog().entry(name)
    shape = entry.shape
    if shape.experts:
        caches = (msgspec.structs.replace(shape.caches[0], layers=12),)
        shape = msgspec.structs.replace(shape, experts=FEW_EXPERTS, layers=12, caches=caches)
    return write_skeleton(folder / f"{name}.gguf", architecture_of(entry), shape)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3-0.6b", {}),
        ("qwen3-0.6b", {"kv_type": "q8_0"}),
        ("qwen3-0.6b", {"parallel": 2, "ctx": 2048}),
        ("qwen3-0.6b", {"gpu_layers": 15}),
        ("gemma-3-1b", {}),
        ("gemma-3-1b", {"gpu_layers": 15}),
        ("qwen3.5-0.8b", {}),
        ("qwen3.5-0.8b", {"gpu_layers": 15}),
        ("qwen3-30b-a3b", {}),
        ("qwen3-30b-a3b", {"cpu_experts": 8}),
    ],
    ids=str,
)
def test_the_buffers_are_within_a_twentieth_of_the_prediction(tmp_path, name, flags):
    flags = {"fit": False, "ctx": 4096} | flags
    (predicted,), allocated = predicted_and_allocated(skeleton(name, tmp_path), "none", **flags)
    print(f"{predicted:.0f} MiB predicted, and {allocated.total():.0f} MiB allocated")
    assert allocated.total() - 1 <= predicted <= 1.05 * allocated.total()


def test_a_model_that_is_too_large_loads_partly_on_the_cpu(tmp_path):
    path, here, notices = str(skeleton("qwen3-0.6b", tmp_path)), detect(), Notices()
    asked = parse_flags("none", ctx=1024, kv_type="f16")
    whole = footprint_of(prepare(path, *asked, notices, here)).total
    small = replace(here, gpus=(replace(here.gpus[0], free=whole - 200 * MIB),))
    with Pair(prepare(path, *asked, notices, small), notices) as pair:
        assert pair.context.model.on_gpu and 0 < pair.config.gpu_layers < 28
    assert "layers on the GPU and the rest on the CPU" in notices.text


def test_running_out_gives_one_message(tmp_path):
    """One layer's keys alone would take 256 GiB."""
    shape = Shape(1, 1, 64, 1024, generated.VOCABULARY, 2**20, (Cache(1, 1024, 128),), 64)
    path = write_skeleton(tmp_path / "m.gguf", "llama", shape)
    chat = ("chat", path, "-p", "Hi", "--ctx", 2**20, "--kv-type", "f16", "--gpu-layers", -1)
    assert "more than is free" in error_of(*chat)
    assert "Close other programs, or try --ctx" in error_of(*chat, "--no-fit")


def test_a_pair_that_is_left_open_does_not_spoil_the_exit(tmp_path):
    path = generated.target("llama").write(tmp_path / "m.gguf")
    script = (
        "import logging, sys; from localspec.api import load\n"
        "pair = load(sys.argv[1], draft=sys.argv[1], ctx=512)\n"
        "next(pair.stream('Hi'))\n"
        "logging.basicConfig(level=logging.DEBUG)"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("~llama_context") >= 2
