"""What a build of llama.cpp can do, asked in a child process, since a wrong build may crash."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import msgspec

from localspec.errors import LocalspecError

_SECONDS = 120


class Runtime(msgspec.Struct, frozen=True):
    backends: tuple[str, ...]
    gpus: tuple[tuple[str, str], ...]
    """Each has its backend and its name."""
    reads_images: bool = True


def probe(folder: Path | None = None) -> Runtime:
    """Load the llama-cpp-python in `folder`, or else the one that is installed."""
    environment = os.environ | {"GGML_NO_BACKTRACE": "1"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # A card that is hidden today still counts.
    if folder:
        environment.pop("LLAMA_CPP_LIB_PATH", None)
        environment["PYTHONPATH"] = search_path_with(folder)
    command = [sys.executable, "-P", "-m", __name__]
    try:
        child = subprocess.run(
            command, input=b"", capture_output=True, env=environment, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        reason = "it hangs"
    else:
        if not child.returncode:
            return msgspec.json.decode(child.stdout.splitlines()[-1], type=Runtime)
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = last_line.rpartition("': ")[2] or f"status {child.returncode}"
        if child.returncode == -signal.SIGILL:
            reason = "it needs instructions that this processor lacks"
    raise LocalspecError(f"It does not load: {reason.rstrip('.')}.", "Run `localspec setup`.")


def search_path_with(folder: Path) -> str:
    """Return the PYTHONPATH with which the build in `folder` hides any that is installed."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


if __name__ == "__main__":
    from localspec.runtime import devices, projector

    found = tuple((device.backend, device.name) for device in devices.gpus())
    runtime = Runtime(devices.backends(), found, projector.has_library())
    print("\n" + msgspec.json.encode(runtime).decode())
