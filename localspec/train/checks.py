"""Whatever would end a run, found before the long work."""

import importlib.util
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.models.architectures import TAPPED
from localspec.models.checked import EAGLE3, Gguf
from localspec.models.head_pairing import HEAD_FIX
from localspec.models.header import read_header
from localspec.models.heads import usual_taps
from localspec.reporting import MIB, format_memory, format_size
from localspec.train.design import Design
from localspec.train.order import Order
from localspec.train.workspace import Workspace

_FEWEST_CACHED_TOKENS = 2000
_SPARE_DISK = 256 * MIB


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise LocalspecError(
            "Training needs PyTorch, which is not installed.",
            "Install the extra localspec[train]: in localspec's folder, run "
            '`pip install ".[train]"`, or start this command as `python3 run.py train`.',
        )


def choose_taps(target: Gguf) -> tuple[int, ...]:
    if (architecture := target.header.architecture) not in TAPPED:
        raise LocalspecError(
            f"No head can be trained for {target.name}: llama.cpp has no taps for the hidden "
            f"states of {architecture} models.",
            HEAD_FIX,
        )
    layers = target.shape.layers
    return usual_taps(layers) if layers > 6 else (0, layers // 2, layers - 1)


def check_destination(out: Path) -> None:
    if out.suffix.lower() != ".gguf":
        raise LocalspecError(f"--out is {out}, which does not end in .gguf.", "Name a .gguf file.")
    if out.is_dir() or not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise LocalspecError(
            f"Cannot write the head to {out}.", "Name a file in a folder that you can write to."
        )
    if out.exists() and not _is_eagle_head(out):
        raise LocalspecError(f"{out} exists, and is not an EAGLE head.", "Name another file.")


def affordable_design(designs: Iterable[Design], context: int, free: int, where: str) -> Design:
    """The first that can be trained in `free` bytes."""
    for design in designs:
        if (needed := design.training_bytes(context)) <= free:
            return design
    raise LocalspecError(
        f"Training needs about {format_memory(needed)} of {where}, and {format_memory(free)} "
        "is free.",
        "Close other programs, lower --ctx, or try another --train-on. --no-fit tries anyway.",
    )


def features_budget(
    order: Order, workspace: Workspace, design: Design, vocabulary: int, row_bytes: int
) -> int:
    """In bytes, with those that are there already. `vocabulary` is the target's."""
    folder, head = workspace.features, 2 * (design.parameters + vocabulary * design.width)
    if (free := shutil.disk_usage(order.out.parent).free) < head:
        raise _disk_error(order.out.parent, head, free, "give --out a place on another disk")
    # The start, and two checkpoints while one replaces the other, each with three sets of weights.
    beside = 7 * 4 * design.parameters + 2 * head + _SPARE_DISK
    fewest, free = (
        _FEWEST_CACHED_TOKENS * row_bytes,
        shutil.disk_usage(folder).free + workspace.size,
    )
    if free < beside + fewest:
        raise _disk_error(folder, beside + fewest, free, "set LOCALSPEC_HOME to another disk")
    if order.disk < fewest:
        raise LocalspecError(
            f"--disk allows {format_size(order.disk)}, and the states of a few replies take "
            f"{format_size(fewest)}.",
            "Raise it.",
        )
    return int(min(order.disk, max(fewest, (free - beside) * 0.8)))


def _disk_error(folder: Path, needed: int, free: int, otherwise: str) -> LocalspecError:
    return LocalspecError(
        f"Training needs {format_size(needed)} in {folder}, and {format_size(free)} is free.",
        f"Make room, or {otherwise}.",
    )


def _is_eagle_head(path: Path) -> bool:
    with suppress(LocalspecError):
        return read_header(path).architecture == EAGLE3
    return not path.stat().st_size
