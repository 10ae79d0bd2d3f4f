"""Run the checks, on a build of llama.cpp that suits them. `python3 run.py check` calls this."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.plan.hardware.cards import find_cards
from localspec.plan.hardware.machine import CPU, VULKAN
from localspec.plan.hardware.probe import search_path_with
from localspec.runtime.library.installation import VERSION, is_installed
from localspec.setup.installer import Requirements, present, set_up
from localspec.ui.terminal.reporter import TerminalReporter
from scripts import old_lavapipe

PROGRAMS = Path(sys.executable).parent
CHECKS = [
    ["ruff", "check", "."],
    ["ruff", "format", "--check", "."],
    ["mypy", "--strict", "localspec"],
    ["lint-imports"],
    ["python", "-m", "scripts.lint_kernels"],
    ["python", "-m", "scripts.lint_page"],
    ["pytest", "--numprocesses", "2", "--dist", "loadfile"],
]
GPU_CHECKS = [["pytest", "--gpu", "--verbose", "-rP", "tests/gpu"]]


def use_runtime(wanted, reporter, *, may_install):
    """One that is installed stays as it is. If it does not suit, another goes in front of it."""
    if (runtime := present()) and wanted.are_met(runtime, has_gpu=True):
        return runtime
    if may_install and not is_installed():
        return set_up(wanted, reporter)
    folder = Path(sys.prefix, f"llama-{VERSION}-{wanted.backend or 'GPU'}".lower())
    runtime = set_up(wanted, reporter, folder)
    os.environ["PYTHONPATH"] = search_path_with(folder)
    return runtime


def use_gpu(reporter):
    has_gpu = any(card.pays for card in find_cards()) or bool((old := present()) and old.gpus)
    if not has_gpu:  # ggml passes over a software renderer, such as lavapipe, unless it is named.
        os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", "0")
    wanted = Requirements(None if has_gpu else VULKAN, cmake_args="")
    runtime = use_runtime(wanted, reporter, may_install=has_gpu)
    if any(old_lavapipe.is_affected(name) for _, name in runtime.gpus):
        os.environ["LD_PRELOAD"] = str(old_lavapipe.build_workaround(Path(sys.prefix)))
    reporter.notice(f"Checking on: {', '.join(map(' '.join, runtime.gpus)) or 'no GPU'}")


def main():
    parser = argparse.ArgumentParser("run.py check", description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="Run the tests that need a GPU.")
    on_gpu = parser.parse_args().gpu
    reporter = TerminalReporter()
    try:
        if on_gpu:
            use_gpu(reporter)
        else:
            use_runtime(Requirements(CPU, rpc=True, cmake_args=""), reporter, may_install=True)
    except LocalspecError as error:
        return f"error: {error}"
    for program, *arguments in GPU_CHECKS if on_gpu else CHECKS:
        print(f"== {' '.join([program, *arguments])}", file=sys.stderr, flush=True)
        if status := subprocess.call([PROGRAMS / program, *arguments]):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
