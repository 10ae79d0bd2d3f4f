"""Why a GPU is idle, and the command that puts it to work."""

import os
from dataclasses import dataclass

from localspec.plan.hardware.machine import CUDA, Machine
from localspec.runtime.library import devices


@dataclass(frozen=True)
class Advice:
    problem: str
    command: str | None = None


def advise(machine: Machine) -> Advice | None:
    if not machine.idle_gpus:
        return None
    gpu = machine.idle_gpus[0]
    if gpu.backend in devices.backends():
        hidden = gpu.backend == CUDA and "CUDA_VISIBLE_DEVICES" in os.environ
        return Advice(
            f"llama.cpp is built for {gpu.backend} but does not see the {gpu.name}. "
            + ("Check CUDA_VISIBLE_DEVICES." if hidden else "Update the GPU's driver.")
        )
    problem = f"The {gpu.name} is idle: this llama.cpp is not built for it. To use it, run:"
    return Advice(problem, "localspec setup")
