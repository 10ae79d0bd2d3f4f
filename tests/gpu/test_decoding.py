"""Replies on a GPU, held to the CPU's and to forward passes in NumPy."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from localspec.engine.spec_decode.policy import FixedPolicy
from localspec.models import generated
from localspec.runtime.batches.outputs import logits_of
from localspec.runtime.layout import SHORTLIST
from localspec.runtime.library import native
from localspec.selftest.checks import (
    CHECKS,
    MARGIN,
    placements_agree,
    write_experts,
)
from localspec.selftest.steering import text_of
from testkit.clients.commands import run_json
from testkit.models.heads import NORMS_OF_3_1, assistant, dflash, eagle, load, mtp, two_turns, watch
from testkit.pairs import load_pair
from testkit.scripted import Outcome
from testkit.steering import Spoiling, assert_plain, drafter_of, reply
from testkit.surroundings.devices import layer_devices

HEADS = {
    "mtp": mtp,
    "mtp sidecar": partial(mtp, sidecar=True),
    "assistant": assistant,
    "eagle3": eagle,
    "eagle3.1": partial(eagle, checkpoint="specforge", scored=100, **NORMS_OF_3_1),
    "dflash": dflash,
    "dflash2": partial(dflash, version=2),
    "dspark": partial(dflash, version="dspark"),
}


@pytest.mark.parametrize("name", CHECKS)
def test_the_self_tests_check_passes(tmp_path, name):
    print(CHECKS[name](tmp_path))


@pytest.mark.parametrize(
    ("flags", "on_cpu", "moved_experts"),
    [
        ({}, 0, 0),
        ({"kv_type": "q8_0"}, 0, 0),
        ({"gpu_layers": 3}, 2, 0),
        ({"cpu_experts": 3}, 0, 3),
        ({"cpu_experts": 4, "expert_cache": 2}, 0, 4),
    ],
    ids=str,
)
def test_each_placement_gives_the_cpus_logits(tmp_path, flags, on_cpu, moved_experts):
    with native.captured_log() as log:
        print(placements_agree(tmp_path, [flags]))
    assert [place == "CPU" for place in layer_devices(log)[-5:]] == [n < on_cpu for n in range(5)]
    assert sum("overridden to" in line for line in log) == 3 * moved_experts


def test_experts_on_the_cpu_run_on_our_kernels(tmp_path):
    experts = write_experts(tmp_path)

    def bits(kernels, on_cpu):
        script = (
            "import sys; from testkit.pairs import load_pair\n"
            "from localspec.runtime.layout import Wiring\n"
            f"with load_pair(sys.argv[1], fit=False, cpu_experts={on_cpu}) as pair:\n"
            "    (log,) = pair.context.tap(Wiring(layers=(1, 2, 3))).logs\n"
            "    pair.slots[0].decode([5, 6, 7, 8], 4)\n"
            "    print(log.read(0, 4).tobytes().hex())"
        )
        environment = os.environ | {"LOCALSPEC_KERNELS": kernels}
        return subprocess.check_output([sys.executable, "-c", script, experts], env=environment)

    # The two sum in different orders, so their bits differ wherever the CPU multiplies. Hidden
    # states are compared, since CUDA rounds the output layer's input to eight bits.
    assert bits("auto", 0) == bits("stock", 0)
    assert bits("auto", 4) != bits("stock", 4)


@pytest.mark.parametrize("name", HEADS)
def test_each_heads_logits_match_the_reference(tmp_path, name):
    errors = two_turns(HEADS[name](tmp_path), MARGIN, fit=True)
    assert set(errors) == {1, 2, 3} and max(errors.values()) < MARGIN


def test_an_mtp_head_beside_offloaded_layers(tmp_path):
    with native.captured_log() as log:
        errors = two_turns(mtp(tmp_path), MARGIN, gpu_layers=3)
    assert layer_devices(log).count("CPU") == 2
    assert max(errors.values()) < MARGIN


@pytest.mark.parametrize(
    ("architecture", "length", "flags"),
    [
        ("llama", 3, {}),
        ("llama", 3, {"draft_device": "cpu"}),
        ("llama", 3, {"gpu_layers": 4}),
        ("qwen35", 3, {}),  # It has snapshots.
        ("qwen3next", 3, {}),  # It has only checkpoints.
        ("gemma4", 3, {}),
    ],
    ids=str,
)
def test_a_draft_models_wrong_tokens_are_rolled_back(tmp_path, architecture, length, flags):
    path, prompt = generated.target(architecture).write(tmp_path / "m.gguf"), text_of(64)
    with load_pair(path, path, length=length, threads=1, **flags) as pair:
        pair.engine.policy = FixedPolicy(length, None, [Spoiling(drafter_of(pair), 0.5)])
        pair.engine.reproducible = None
        first = reply(pair, prompt, 40)
        later = [*prompt[:-4], *first.tokens[-10:], *text_of(20, seed=1)]
        second = reply(pair, later, 20)
    assert 0.1 < first.statistics.acceptance_rate < 0.9 and second.statistics.cached_tokens > 50
    with load_pair(path, gpu_layers=0) as on_cpu:
        assert_plain(on_cpu, prompt, first.tokens, MARGIN)
        assert_plain(on_cpu, later, second.tokens, MARGIN)


def test_lookup_keeps_the_answer(tmp_path):
    path = generated.target("llama", context=0.1).write(tmp_path / "m.gguf")
    with load_pair(path, "lookup", length=3) as pair:
        prompt = text_of(20)
        prompt += [*reply(pair, prompt, 30).tokens, *prompt]
        outcome = reply(pair, prompt, 40)
    assert outcome.statistics.drafted > 10
    with load_pair(path, gpu_layers=0) as on_cpu:
        assert_plain(on_cpu, prompt, outcome.tokens, MARGIN)


@pytest.mark.parametrize("name", ["mtp", "eagle3", "dflash"])
def test_no_whole_row_of_a_heads_logits_leaves_the_gpu(tmp_path, name):
    """llama.cpp's buffer for whole rows is marked, and the marks must all stay."""
    with load(HEADS[name](tmp_path), fit=True) as pair:
        watcher, size = watch(pair), pair.vocabulary.size
        reply(pair, text_of(20), 12)
        handle = watcher.inner._head._context.handle
        logits_of(handle, 1, size)[:] = 12345
        reply(pair, text_of(20), 12)
        assert (logits_of(handle, 1, size) == 12345).all()
    assert {np.isfinite(logits).sum() for *_, logits in watcher.seen} == {SHORTLIST}


def test_a_greedy_second_turn_keeps_its_cache_and_a_series_repeats(tmp_path):
    path = generated.target("llama").write(tmp_path / "m.gguf")

    def series():
        with load_pair(path, path, "lookup") as pair:
            first = Outcome(pair.engine, text_of(40), max_tokens=60)
            later = [*text_of(40), *first.tokens, *text_of(20, seed=1)]
            second = Outcome(pair.engine, later, max_tokens=20)
        assert second.statistics.cached_tokens == 99
        return [(step.drafted, step.accepted) for step in second.steps], second.tokens

    assert series() == series()


def test_a_seed_gives_the_same_reply_in_every_run(tmp_path, gpu):
    path = generated.target("llama").write(tmp_path / "m.gguf")

    def chat(seed):
        flags = ("--draft", path, "--draft", "lookup", "--seed", seed, "--temperature", 1)
        return run_json("chat", path, "-p", "Hi", "--ctx", 512, "--max-tokens", 40, *flags)

    first, again = chat(1), chat(1)
    assert gpu.name in first["backend"]
    assert first["tokens"] == again["tokens"] != chat(2)["tokens"]


def test_published_weights_answer(smollm2):
    flags = ("--draft", "none", "--temperature", 0, "--max-tokens", 8, "--ctx", 256)
    question = ("--system", ".", "-p", "What is the capital of France?")
    reply = run_json("chat", smollm2("135M", "Q8_0"), *question, *flags)
    assert "Paris" in reply["text"]
