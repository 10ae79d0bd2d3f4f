#!/usr/bin/env python3
"""Set up localspec in .venv, then run it or its checks.

    python3 run.py chat smollm2-1.7b    any localspec command
    python3 run.py check                lint, types, import rules and tests
    python3 run.py check --gpu          the tests that need a GPU
    python3 run.py bundle               pack those and a race for a machine with no network

An old Python hands over to one of 3.11 or later. The checks need a C++ compiler, Node.js and
Chromium, and on Linux a few more programs, which .ci/run installs.
"""

import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent
LOCK = ROOT / "requirements.lock"
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PIP = [PROGRAMS / "python", "-m", "pip", "--disable-pip-version-check"]
TORCH = "torch==2.13.0"  # Not in the lock file, which would hold every machine to its CUDA build.


def say(message):
    print(message, file=sys.stderr, flush=True)


def call(*command):
    # Standard input and output belong to the command that follows.
    if subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr):
        sys.exit("Setting up failed: see the message above, and docs/install.md.")


def once(name, inputs, step):
    """Take a step again only when what it depends on has changed."""
    stamp = ENVIRONMENT / f"localspec-{name}"
    wanted = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not (stamp.exists() and stamp.read_text() == wanted):
        stamp.unlink(missing_ok=True)
        step()
        stamp.write_text(wanted)


def install_package():
    say(f"Setting up {ENVIRONMENT}")
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    say("Installing localspec, and compiling its kernels. This takes a few minutes, once.")
    call(*PIP, "install", "--quiet", "--constraint", LOCK, "--editable", ROOT)


def update_kernels(*, or_failed):
    """Installing compiles them, and fetches a compiler if there is none."""
    from scripts import build_kernels  # It needs the newer Python.

    if build_kernels.are_stale(or_failed=or_failed):
        install_package()


def newer_python():
    """Return the command of one, or exit with the command that installs one."""
    names = [f"python3.{minor}" for minor in range(15, 10, -1)]
    names += ["/opt/homebrew/bin/python3", "/usr/local/bin/python3"]
    commands = [*([name] for name in names), ["py", "-3"]]
    # uv downloads a Python if it has to.
    for uv in (["uv"], [str(Path.home() / ".local/bin/uv")], [sys.executable, "-m", "uv"]):
        commands.append([*uv, "run", "--no-project", "--python", "3.13", "python"])
    trial = ["-c", "import sys; sys.exit(sys.version_info < (3, 11))"]
    for command in commands:
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        if shutil.which(command[0]) and subprocess.call([*command, *trial], **quiet) == 0:
            return command
    if os.name == "nt":
        install = "winget install Python.Python.3.13"
    else:
        again = " ".join(map(shlex.quote, ["python3", *sys.argv]))
        with_pip = "python3 -m pip install --user uv"
        uv = with_pip if find_spec("pip") else "curl -LsSf https://astral.sh/uv/install.sh | sh"
        install = f"{uv} && {again}"
    sys.exit(f"localspec needs Python 3.11 or later. This command gets one:\n\n    {install}\n")


def hand_over(*command):
    if os.name == "posix":  # No process stays behind to show a key among its arguments.
        os.execvp(command[0], list(map(str, command)))
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for localspec to handle.
    return subprocess.call(command)


def has_nvidia_gpu():
    return bool(shutil.which("nvidia-smi")) and "GPU 0" in subprocess.getoutput("nvidia-smi -L")


def set_up_training(*, on_gpu):
    """PyTorch is large, so it waits until it is needed. A build that is already there stays."""
    probe = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
    if subprocess.call([PROGRAMS / "python", "-c", probe, "torch", "sympy"]) == 0:
        return
    say("Installing PyTorch")
    # PyPI's build is for CUDA on Linux, and for the CPU on Windows. A Mac has just one.
    if sys.platform != "darwin" and not (on_gpu and sys.platform == "linux"):
        build = "cu130" if on_gpu else "cpu"
        install = [*PIP, "install", "--quiet", "--no-deps", f"{TORCH}+{build}"]
        # pip's own indexes come first, in case one of them is a mirror that has it.
        if subprocess.run(install, input=b"", capture_output=True).returncode:
            call(*install, "--index-url", f"https://download.pytorch.org/whl/{build}")
    call(*PIP, "install", "--quiet", "--constraint", LOCK, TORCH)


def main(arguments):
    if sys.version_info < (3, 11):  # noqa: UP036
        return hand_over(*newer_python(), __file__, *arguments)
    name, *rest = arguments or [None]
    project = LOCK.read_bytes(), (ROOT / "pyproject.toml").read_bytes(), ROOT
    once("package", project, install_package)
    update_kernels(or_failed=name == "setup")
    if module := {"check": "scripts.check", "bundle": "scripts.offline.pack"}.get(name):
        once("tools", project, lambda: call(*PIP, "install", "--quiet", "--requirement", LOCK))
        if arguments == ["check"]:
            set_up_training(on_gpu=False)
        return subprocess.call([PROGRAMS / "python", "-m", module, *rest], cwd=ROOT)
    if name != "setup" and (options := os.environ.get("CMAKE_ARGS")):
        once("runtime", options, lambda: call(PROGRAMS / "localspec", "setup"))
    if name == "train" or "--learn" in rest:
        set_up_training(on_gpu=has_nvidia_gpu())
    return hand_over(PROGRAMS / "localspec", *arguments)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
