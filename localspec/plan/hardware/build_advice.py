"""Why a GPU is idle, and the command that puts it to work."""

import importlib.util
import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from localspec.plan.hardware.machine import Machine
from localspec.runtime import devices, native

# (the compiler that the build needs, where to get it)
_TOOLKITS = {
    "CUDA": ("nvcc", "the CUDA Toolkit"),
    "Vulkan": ("glslc", "the Vulkan SDK"),
    "Metal": ("clang", "Xcode's command line tools"),
}


@dataclass(frozen=True)
class Advice:
    problem: str
    command: str | None = None


def advise(machine: Machine) -> Advice | None:
    if not machine.idle_gpus:
        return None
    gpu = machine.idle_gpus[0]
    if gpu.backend in devices.backends():
        hidden = gpu.backend == "CUDA" and "CUDA_VISIBLE_DEVICES" in os.environ
        return Advice(
            f"llama.cpp is built for {gpu.backend} but does not see the {gpu.name}. "
            + ("Check CUDA_VISIBLE_DEVICES." if hidden else "Update the GPU's driver.")
        )
    compiler, toolkit = _TOOLKITS[gpu.backend]
    first = "" if shutil.which(compiler) else f"install {toolkit}, put {compiler} on the path, and "
    return Advice(
        f"The {gpu.name} is idle: llama.cpp is built for the CPU only. To use it, {first}run:",
        _rebuild_command(f"-DGGML_{gpu.backend.upper()}=on"),
    )


def _rebuild_command(option: str) -> str:
    environment, package = Path(sys.prefix), f"llama-cpp-python=={native.VERSION}"
    if (environment / "localspec-setup").exists():  # made by run.py
        words = [sys.executable, str(environment.parent / "run.py"), "doctor"]
    elif importlib.util.find_spec("pip"):
        afresh = ["--force-reinstall", "--no-cache-dir", "--no-deps"]
        words = [sys.executable, "-m", "pip", "install", *afresh, package]
    else:
        afresh = ["--reinstall", "--no-cache", "--no-deps"]
        words = ["uv", "pip", "install", "--python", sys.executable, *afresh, package]
    if os.name == "nt":  # PowerShell
        return f"$env:CMAKE_ARGS='{option}'; & {shlex.join(words)}"
    return f"CMAKE_ARGS={option} {shlex.join(words)}"
