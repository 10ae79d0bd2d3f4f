from contextlib import closing
from dataclasses import replace

import pytest

from localspec.config import LoadConfig, Placement
from localspec.errors import CacheTypeError, LocalspecError
from localspec.models.generated.tokenizer import TOKENS
from localspec.models.gguf.shape import Cache, Experts, Shape
from localspec.reporting import MIB
from localspec.runtime.base_context import BaseContext
from localspec.runtime.dry_run import DryRun, read_buffers
from localspec.runtime.layout import Buffers, Layout
from localspec.runtime.library import native
from localspec.runtime.model import Model
from testkit.models.skeleton import write_skeleton
from testkit.models.tiny import write_tiny_model

LAYOUT = Layout.choose(LoadConfig(ctx=1024, kv_type="f16"), 32, on_gpu=False)


def test_a_dry_run_gives_the_sizes_of_a_real_one(smollm2):
    shards = [smollm2("135M", "Q4_0")]
    with closing(Model(shards, Placement(0), name="real")) as model, native.captured_log() as log:
        BaseContext(model, LAYOUT, threads=1).close()
    with closing(DryRun()) as dry_run:
        buffers = dry_run.measure("dry", shards, LAYOUT)
    assert buffers == read_buffers(log)
    assert buffers.kv_cache == 1024 * 30 * 3 * 64 * 2 * 2


def test_a_gpus_buffers_are_told_from_the_hosts():
    log = [
        "llama_kv_cache:      CUDA0 KV buffer size =     0.00 MiB",
        "llama_kv_cache: size =  768.00 MiB ( 32768 cells,  12 layers,  1/1 seqs), K (f16): 384.00",
        "llama_kv_cache: size =   54.00 MiB (  2304 cells,  12 layers,  1/1 seqs), K (f16):  27.00",
        "llama_memory_recurrent: size =  598.50 MiB (     1 cells,  64 layers,  1 seqs  3 rs_seq)",
        "sched_reserve:      CUDA0 compute buffer size =   459.00 MiB",
        "sched_reserve:      CUDA1 compute buffer size =   472.00 MiB",
        "sched_reserve:  CUDA_Host compute buffer size =   260.00 MiB",
    ]
    assert read_buffers(log) == Buffers(822 * MIB, 598.5 * MIB, 472 * MIB, 260 * MIB)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_a_file_that_aborts_llama_cpp_is_an_error(tmp_path, kv_type):
    experts = {"expert_count": 2, "expert_used_count": 3}
    path = write_tiny_model(tmp_path / "m.gguf", metadata=experts)
    with (
        closing(DryRun()) as dry_run,
        pytest.raises(LocalspecError, match=r"crashes on m: .*ASSERT"),
    ):
        dry_run.measure("m", [path], replace(LAYOUT, kv_type=kv_type))


def test_a_crash_that_only_the_type_of_cache_causes_is_not_blamed_on_the_file(tmp_path):
    """With so many experts in use, a quantized cache takes the graph past llama.cpp's limit."""
    shape = Shape(
        1,
        24,
        128,
        2,
        len(TOKENS),
        2048,
        (Cache(24, 2, 64),),
        feed_forward=64,
        experts=Experts(32, 12, 64),
    )
    path = write_skeleton(tmp_path / "m.gguf", "llama", shape)
    with closing(DryRun()) as dry_run, pytest.raises(CacheTypeError, match="with a q8_0 cache"):
        dry_run.measure("m", [path], replace(LAYOUT, kv_type="q8_0"))
