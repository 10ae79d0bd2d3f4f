"""What a build of llama.cpp can do, tried in a child process, since a wrong build may crash."""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec

from localspec.errors import InstructionsError, LocalspecError
from localspec.runtime.library.aborts import LACKS_INSTRUCTIONS, why_it_ended

_SECONDS = 600  # A driver may have to compile the kernels first.
_FIX = "Run `localspec setup`."
_BATCHES = (64, 4, 1)  # A backend has other kernels for each.
_TOLERANCE = 1.0  # in logits that spread by about 3


class Runtime(msgspec.Struct, frozen=True):
    backends: tuple[str, ...]
    gpus: tuple[tuple[str, str], ...]
    """Each GPU has its backend and its name."""
    reads_images: bool = True


def probe(folder: Path | None = None) -> Runtime:
    """Decode with the llama-cpp-python in `folder`, or else with the one that is installed."""
    environment = os.environ | {"GGML_NO_BACKTRACE": "1", "LOCALSPEC_KERNELS": "stock"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # A card that is hidden today still counts.
    if folder:
        environment.pop("LLAMA_CPP_LIB_PATH", None)
        environment["PYTHONPATH"] = search_path_with(folder)
    try:
        with tempfile.TemporaryDirectory(prefix="localspec-") as work:
            command = [sys.executable, "-P", "-m", __name__, work]
            child = subprocess.run(
                command, input=b"", capture_output=True, env=environment, timeout=_SECONDS
            )
    except subprocess.TimeoutExpired:
        raise LocalspecError("It hangs.", _FIX) from None
    if not child.returncode:
        return msgspec.json.decode(child.stdout.splitlines()[-1], type=Runtime)
    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    reason = why_it_ended(child.returncode, last_line.rpartition("': ")[2])
    kind = InstructionsError if reason.startswith(LACKS_INSTRUCTIONS) else LocalspecError
    raise kind(f"It does not {'decode' if child.stdout else 'load'}: {reason}.", _FIX)


def search_path_with(folder: Path) -> str:
    """Return the PYTHONPATH with which the build in `folder` hides any that is installed."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def _try_here(folder: Path) -> Runtime:
    import numpy as np

    from localspec.config import LoadConfig, Placement
    from localspec.models import generated
    from localspec.runtime import projector
    from localspec.runtime.context import Context
    from localspec.runtime.layout import Layout
    from localspec.runtime.library import devices
    from localspec.runtime.model import Model

    if lacking := devices.lacking_instructions():
        sys.exit(f"{LACKS_INSTRUCTIONS} ({', '.join(lacking)})")
    gpus = tuple((device.backend, device.name) for device in devices.gpus())
    print("It has loaded.", flush=True)
    path = generated.target("llama").write(folder / "trial.gguf", "Q8_0")
    layout, logits = Layout.choose(LoadConfig(ctx=256), 1, on_gpu=False), []
    for gpu_layers in (0, -1) if gpus else (0,):
        with (
            closing(Model([path], Placement(gpu_layers), name="a trial model")) as model,
            closing(Context(model, layout, threads=1)) as context,
        ):
            logits.append([context.slots[0].decode(range(n), 1).copy() for n in _BATCHES])
    if not np.abs(np.subtract(logits[0], logits[-1])).max() < _TOLERANCE:
        sys.exit("it computes wrong numbers")
    return Runtime(devices.backends(), gpus, projector.has_library())


if __name__ == "__main__":
    print("\n" + msgspec.json.encode(_try_here(Path(sys.argv[1]))).decode())
