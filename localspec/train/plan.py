"""What a run trains and where, with the checks that come before the long work."""

import importlib.util
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from localspec.config import BASE_CTX
from localspec.drafters.head_spec import HEAD_FIX, HeadSpec
from localspec.drafters.kinds.eagle import EagleSpec
from localspec.drafters.request import METHODS, NONE, DraftRequest
from localspec.drafters.resolve import DraftAccess, resolve_drafters
from localspec.errors import LocalspecError, SourceUnavailableError
from localspec.messages.case import Case
from localspec.models.convert.eagle_config import EAGLE_TAPS, usual_taps
from localspec.models.gguf.architectures import TAPPED
from localspec.models.gguf.head_kinds import EAGLE3
from localspec.models.gguf.header import read_header
from localspec.models.gguf.local import LocalModel
from localspec.models.gguf.model import GgufModel
from localspec.models.gguf.weights import weigh
from localspec.models.info import ModelInfo, find_model_info
from localspec.plan.hardware.choose import this_machine
from localspec.plan.load_plan import LoadPlan
from localspec.plan.prepare import prepare
from localspec.reporting import MIB, Reporter, format_memory, format_size
from localspec.runtime.layout import Wiring, rounded_cells
from localspec.train.config import TimeBudget, TrainConfig
from localspec.train.data.features import row_type
from localspec.train.data.sources import Source
from localspec.train.head.dimensions import Design, cheap_designs, trainable_designs
from localspec.train.head.export import EMBEDDINGS, output_table
from localspec.train.workspace import Workspace

if TYPE_CHECKING:
    from localspec.train.optim.device import TorchDevice

BYTES_A_TOKEN = 2.5
TEMPLATE_TOKENS = 640  # Some bring a long system prompt of their own.
_FEWEST_CACHED_TOKENS = 2000
_SPARE_DISK = 256 * MIB


@dataclass(frozen=True)
class TrainPlan:
    config: TrainConfig
    load: LoadPlan
    """This loads the target alone."""
    start: LocalModel | None
    wiring: Wiring
    design: Design
    device: "TorchDevice"

    @property
    def target(self) -> LocalModel:
        return self.load.target.files

    @property
    def row_bytes(self) -> int:
        return row_type(EAGLE_TAPS * self.target.shape.width).itemsize


def plan_training(
    model: str,
    config: TrainConfig,
    sources: Sequence[Source],
    time_budget: TimeBudget,
    reporter: Reporter,
    access: DraftAccess = DraftAccess.DOWNLOAD,
) -> TrainPlan:
    header = None
    with suppress(SourceUnavailableError):  # Fetching it explains that.
        if header := find_model_info(model, Reporter(), prefer_header=True).gguf:
            choose_taps(header)
    machine = this_machine(config.options.config, reporter)
    from localspec.train.optim.device import choose_device  # PyTorch is slow to import.

    device, left = choose_device(config.train_on, machine, reporter), time_budget.left
    settings = config.options.config
    if "ctx" not in settings.given:
        settings = settings.with_flags(ctx=_context(config, sources))
    load = prepare(model, DraftRequest.parse([NONE]), settings, reporter, device.leaving(machine))
    target = load.target.files
    start, wiring = None, Wiring(choose_taps(target))
    if config.start:
        start, wiring = _head_to_tune(config, load.target, access, reporter)
    if config.start or not isinstance(header, LocalModel):  # A download takes as long as it takes.
        time_budget.charge(time_budget.left - left)
    for table in (EMBEDDINGS, output_table(target)):
        target.read_rows(table, np.zeros(1, int))

    designs = [Design.of_head(start)] if start else designs_for(target, config.width)
    designs = trainable_designs(designs, device.speed * time_budget.training_share)
    design, context = designs[0], load.config.ctx
    if settings.fit:
        design = affordable_design(designs, context, device.free, device.memory_name)
    return TrainPlan(config, load, start, wiring, design, device)


def designs_for(target: LocalModel, width: int | None = None) -> list[Design]:
    shape = target.shape
    if width and width > shape.width:
        raise LocalspecError(
            f"--width is {width:,}, and {target.name} is only {shape.width:,} wide.",
            "Lower it, or leave it out.",
        )
    step = weigh(target).bytes_read(shape)
    return list(cheap_designs(shape.width, shape.vocabulary, step, width))


def _context(config: TrainConfig, sources: Sequence[Source]) -> int:
    """Allow for nearly all prompts. The shorter the context, the more are answered at once."""
    cases = [source.case for source in sources]
    lengths = [text_bytes(c) / BYTES_A_TOKEN + len(c.turns) * config.max_tokens for c in cases]
    usual = int(np.quantile(lengths, 0.98, method="higher"))
    return min(BASE_CTX, rounded_cells(usual + TEMPLATE_TOKENS))


def text_bytes(case: Case) -> int:
    texts = (*(message.content for message in case.history), *case.turns)
    return sum(len(text.encode(errors="replace")) for text in texts)


def _head_to_tune(
    config: TrainConfig, target: ModelInfo, access: DraftAccess, reporter: Reporter
) -> tuple[LocalModel, Wiring]:
    name = str(config.start)
    fix = "Give an EAGLE-3 or 3.1 head, or leave it out to train a new one."
    if name.lower() in METHODS:
        raise LocalspecError(f"--from {name} is not a head's file.", fix)
    (spec,) = resolve_drafters(target, DraftRequest.parse([name]), access, reporter).specs
    if not isinstance(spec, EagleSpec):
        kind = f"a head of another kind ({spec.title})" if isinstance(spec, HeadSpec) else "a model"
        raise LocalspecError(f"{spec.name} is {kind}, which cannot be trained.", fix)
    if config.out.exists() and config.out.samefile(spec.info.files.shards[0]):
        raise LocalspecError(
            "--out would replace the head that --from names.", "Name another file."
        )
    return spec.info.files, spec.wiring


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def require_torch(what: str = "Training") -> None:
    if not has_torch():
        raise LocalspecError(
            f"{what} needs PyTorch, which is not installed.",
            "Install the extra localspec[train]: in localspec's folder, run "
            '`pip install ".[train]"`. `python3 run.py train` installs it by itself.',
        )


def choose_taps(target: GgufModel) -> tuple[int, ...]:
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
    for design in designs:
        if (needed := design.training_bytes(context)) <= free:
            return design
    raise LocalspecError(
        f"Training needs about {format_memory(needed)} of {where}, and {format_memory(free)} "
        "is free.",
        "Close other programs, lower --ctx, or try another --train-on. --no-fit tries anyway.",
    )


def head_bytes(design: Design, vocabulary: int) -> int:
    return 2 * (design.parameters + vocabulary * design.width)


def checkpoint_bytes(design: Design, vocabulary: int) -> int:
    """Count the start, and two checkpoints while one replaces the other, each of three sets."""
    return 7 * 4 * design.parameters + head_bytes(design, vocabulary)


def features_budget(plan: TrainPlan, workspace: Workspace) -> int:
    """Return the bytes that features may take, with those that are on disk already."""
    config, design, vocabulary = plan.config, plan.design, plan.target.shape.vocabulary
    folder, head = workspace.features, head_bytes(design, vocabulary)
    if (free := shutil.disk_usage(config.out.parent).free) < head:
        raise _disk_error(config.out.parent, head, free, "give --out a place on another disk")
    beside = checkpoint_bytes(design, vocabulary) + head + _SPARE_DISK
    fewest = _FEWEST_CACHED_TOKENS * plan.row_bytes
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    free = shutil.disk_usage(existing).free + workspace.size
    if free < beside + fewest:
        raise _disk_error(folder, beside + fewest, free, "set LOCALSPEC_HOME to another disk")
    if config.disk < fewest:
        raise LocalspecError(
            f"--disk allows {format_size(config.disk)}, and the states of a few replies take "
            f"{format_size(fewest)}.",
            "Raise it.",
        )
    return int(min(config.disk, max(fewest, (free - beside) * 0.8)))


def _disk_error(folder: Path, needed: int, free: int, otherwise: str) -> LocalspecError:
    return LocalspecError(
        f"Training needs {format_size(needed)} in {folder}, and {format_size(free)} is free.",
        f"Make room, or {otherwise}.",
    )


def _is_eagle_head(path: Path) -> bool:
    with suppress(LocalspecError):
        return read_header(path).architecture == EAGLE3
    return not path.stat().st_size
