#!/usr/bin/env python3
"""Set up localspec in .venv, then run it or its checks.

    python3 run.py chat smollm2-1.7b    any localspec command
    python3 run.py check                lint, types, import rules and tests

Needs only Python 3.11 or later and a C++ compiler. On Linux, the checks need a few more programs,
which .ci/run installs.
"""

import hashlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from scripts import build_kernels

ROOT = Path(__file__).resolve().parent
LOCK = ROOT / "requirements.lock"
LEAN_BUILD = ROOT / "scripts" / "lean_build.cmake"
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PIP = [PROGRAMS / "python", "-m", "pip", "--disable-pip-version-check"]
TORCH = "torch==2.13.0"  # Not in the lock file, which would hold every machine to its CUDA build.
CHECKS = [
    ["ruff", "check", "."],
    ["ruff", "format", "--check", "."],
    ["mypy", "--strict", "localspec"],
    ["lint-imports"],
    ["python", "-m", "scripts.lint_kernels"],
    ["pytest", "--numprocesses", "2", "--dist", "loadfile"],
]


def say(message):
    print(message, file=sys.stderr, flush=True)


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def pip(*arguments, **options):
    # Standard input and output belong to the command that follows.
    command = [*PIP, *arguments]
    if subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, **options):
        sys.exit("Setting up failed: see pip's message above, and docs/install.md.")


def has_nvidia_gpu():
    return bool(shutil.which("nvidia-smi")) and "GPU 0" in subprocess.getoutput("nvidia-smi -L")


def build_options():
    """The user's CMAKE_ARGS; otherwise CUDA where there is a GPU and a toolkit."""
    options = os.environ.get("CMAKE_ARGS")
    if options is None:
        options = "-DGGML_CUDA=on" if shutil.which("nvcc") and has_nvidia_gpu() else ""
    return f"-DLLAVA_BUILD=OFF {options}".strip()


def processor():
    """The build is tuned to this processor, so another must not reuse it."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    features = (line for line in lines if line.startswith(("flags", "Features")))
    return next(features, platform.processor())


def llama_wheel(options):
    """Compile llama-cpp-python once for each version, set of options and processor."""
    pin = next(
        line for line in LOCK.read_text().splitlines() if line.startswith("llama-cpp-python")
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    key = digest(pin, options, sysconfig.get_platform(), processor())
    folder = cache / "localspec" / "wheels" / key
    if not any(folder.glob("*.whl")):
        say(f"Compiling llama.cpp ({options}). This happens once and takes several minutes.")
        jobs = str(os.cpu_count() or 1)
        environment = {"CMAKE_BUILD_PARALLEL_LEVEL": jobs, **os.environ, "CMAKE_ARGS": options}
        lean = f"--config-settings=cmake.define.CMAKE_PROJECT_INCLUDE={LEAN_BUILD.as_posix()}"
        # pip's own cache would hand back a wheel built with other options.
        command = ["wheel", "--no-deps", "--no-cache-dir", lean, "--wheel-dir", folder, pin]
        pip(*command, env=environment)
    return next(folder.glob("*.whl"))


def set_up():
    stamp = ENVIRONMENT / "localspec-setup"
    options = build_options()
    wanted = digest(LOCK.read_bytes(), (ROOT / "pyproject.toml").read_bytes(), options, ROOT)
    if stamp.exists() and stamp.read_text() == wanted:
        return
    say(f"Setting up {ENVIRONMENT}")
    stamp.unlink(missing_ok=True)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    pip("install", "--quiet", "--no-deps", "--force-reinstall", llama_wheel(options))
    pip("install", "--quiet", "--requirement", LOCK)
    say("Installing localspec, and compiling its kernels")
    pip("install", "--quiet", "--no-deps", "--editable", ROOT)
    stamp.write_text(wanted)


def update_kernels():
    """Installing compiles them. This does so again once their source has changed."""
    if build_kernels.built_fingerprint() != build_kernels.fingerprint():
        say("Compiling localspec's kernels. This takes about half a minute.")
        build_kernels.build(build_kernels.IN_PLACE)


def set_up_training(*, on_gpu):
    """PyTorch is large, so it waits until it is needed. A build that is already there stays."""
    probe = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
    if subprocess.call([PROGRAMS / "python", "-c", probe, "torch", "sympy"]) == 0:
        return
    say("Installing PyTorch")
    # PyPI's build is for CUDA on Linux, and for the CPU on Windows. A Mac has just one.
    if sys.platform != "darwin" and not (on_gpu and sys.platform == "linux"):
        build = "cu130" if on_gpu else "cpu"
        install = ["install", "--quiet", "--no-deps", f"{TORCH}+{build}"]
        # pip's own indexes come first, in case one of them is a mirror that has it.
        if subprocess.run([*PIP, *install], input=b"", capture_output=True).returncode:
            pip(*install, "--index-url", f"https://download.pytorch.org/whl/{build}")
    pip("install", "--quiet", "--constraint", LOCK, TORCH)


def check():
    for program, *arguments in CHECKS:
        say(f"== {' '.join([program, *arguments])}")
        if status := subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT):
            return status
    return 0


def main(arguments):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("localspec needs Python 3.11 or later. Run this script with a newer Python.")
    set_up()
    update_kernels()
    if arguments == ["check"] or arguments[:1] == ["train"]:
        set_up_training(on_gpu=arguments != ["check"] and has_nvidia_gpu())
    if arguments == ["check"]:
        return check()
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for localspec to handle.
    return subprocess.call([PROGRAMS / "localspec", *arguments])


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
