"""The machine that the flags mean."""

import os
from collections.abc import Sequence

from localspec.plan.hardware.described import describe
from localspec.plan.hardware.machine import Machine
from localspec.plan.settings import Wish
from localspec.reporting import Reporter


def choose_machine(
    wish: Wish,
    reporter: Reporter,
    vram: Sequence[int] = (),
    unified: int | None = None,
    ram: int | None = None,
    device: str | None = None,
) -> Machine:
    """Without a description, this one, with a warning if it has a GPU that stays idle."""
    if vram or unified or ram or device:
        described = describe(reporter, vram=vram, unified=unified, ram=ram, device=device)
        return described.as_wished(wish.gpu_layers, wish.threads)

    from localspec.plan.hardware.build_advice import advise  # These load llama.cpp.
    from localspec.plan.hardware.detect import detect

    machine = detect().as_wished(wish.gpu_layers, wish.threads)
    is_hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if (advice := advise(machine)) and not is_hidden_on_purpose:
        reporter.notice(advice.problem, command=advice.command)
    return machine
