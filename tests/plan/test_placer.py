"""Which GPUs take a model and its draft."""

from dataclasses import replace

import pytest

from localspec.errors import LocalspecError
from localspec.plan.fit.export import export_plan
from localspec.plan.hardware.choose import with_bandwidth
from localspec.plan.hardware.machine import RPC, Gpu
from localspec.plan.messages import shortfall
from localspec.plan.planner import Planner
from localspec.reporting import GIB
from testkit.plans import machine, parse_flags, plan_for


def placed(on, model, *drafts, **flags):
    return Planner().place(plan_for(on, model, *drafts, **flags))


def with_worker(on, gib):
    return replace(on, gpus=(Gpu("worker", RPC, gib * GIB, gib * GIB, (50, 50)), *on.gpus))


def test_a_model_that_one_card_holds_goes_on_the_fastest():
    found = placed(with_bandwidth(machine(24, 24), [400, 900]), "qwen3-8b")
    assert found.plan.split == (0, 37) and found.footprint.by_gpu[0] == 0
    assert found.footprint.total == placed(machine(24), "qwen3-8b").footprint.total


def test_a_draft_takes_the_second_card_before_the_target_is_split():
    found = placed(machine(24, 8), "qwen3-32b")
    assert (found.plan.split, found.plan.config.draft_device) == ((65, 0), "1")
    assert "--device-draft CUDA1" in export_plan(found.plan, "llama-server").command


def test_equal_cards_end_up_equally_full_though_the_layers_differ_in_size():
    found = placed(machine(24, 24, ram=64), "gpt-oss-120b", "none", cpu_experts=18)
    first, second = found.footprint.by_gpu
    assert found.fits and abs(first - second) < 2 * GIB and found.plan.split[0] > 25


def test_a_split_that_overfills_one_card_does_not_fit_whatever_the_sum():
    plan = plan_for(machine(24, 8), "qwen3-32b", "none", tensor_split="1,1")
    estimate = Planner().estimate(plan)
    assert not estimate.fits and estimate.footprint.total < plan.machine.budget
    assert estimate.settled.split == (33, 32) and "of memory on GPU 1" in shortfall(estimate)


def test_a_worker_takes_only_what_this_machine_cannot():
    on = with_worker(machine(24, ram=64), 64)
    assert placed(on, "qwen3-14b").plan.split[0] == 0
    large = placed(on, "llama-3.3-70b")
    assert large.fits and 0.9 < large.footprint.by_gpu[1] / on.gpus[1].free <= 0.95
    assert large.plan.config.draft_device == "1"


def test_without_a_gpu_here_the_draft_runs_on_the_cpu_and_counts_as_ram():
    on = with_worker(machine(ram=16), 48)
    alone, paired = (placed(on, "qwen3-32b", draft) for draft in ("lookup", "auto"))
    assert paired.plan.config.draft_device == "cpu"
    assert paired.footprint.total == alone.footprint.total
    assert paired.footprint.ram > alone.footprint.ram + GIB


def test_a_mac_shares_a_model_with_a_worker():
    found = placed(with_worker(machine(unified=32), 32), "llama-3.3-70b", "lookup")
    assert found.fits and all(found.plan.split) and sum(found.plan.split) == 81


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tensor_split": "1,1,1"}, "is for 3 GPUs. Here 0 is GPU, 1 is GPU"),
        ({"tensor_split": "0,0"}, "no GPU a share"),
        ({"draft_device": "2"}, "names no GPU"),
        ({"gpu_layers": 0, "tensor_split": "1,1"}, "leaves nothing"),
    ],
)
def test_flags_must_name_gpus_that_are_there(flags, message):
    with pytest.raises(LocalspecError, match=message):
        machine(24, 24, ram=32).with_config(parse_flags(**flags)[1])
