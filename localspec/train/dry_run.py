"""`train --dry-run`: what a run would learn from, and what it would need. It stores nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from localspec.drafters.resolve import DraftAccess
from localspec.models.convert.eagle_config import EAGLE_TAPS
from localspec.models.gguf.local import LocalModel
from localspec.models.info import ModelInfo, find_model_info
from localspec.reporting import Reporter, format_size
from localspec.train.config import TimeBudget, TrainConfig
from localspec.train.data.corpus import Corpus
from localspec.train.data.features import SHARED_ROWS, row_type
from localspec.train.data.split import MOST_REPLIES, Data, split
from localspec.train.head.dimensions import Design, cheap_designs
from localspec.train.plan import (
    BYTES_A_TOKEN,
    TEMPLATE_TOKENS,
    checkpoint_bytes,
    features_budget,
    has_torch,
    head_bytes,
    plan_training,
    text_bytes,
)
from localspec.train.resume import find_run
from localspec.train.stages.agenda import make_agenda
from localspec.train.stages.generate import load_teacher
from localspec.train.stages.outlook import look_ahead


@dataclass(frozen=True)
class Estimate:
    data: Data
    feature_bytes: int
    checkpoint_bytes: int
    head_bytes: int
    notes: list[str]
    prompts_used: int | None = None
    """Without the target's speed this is None, and the sizes are upper bounds."""

    @property
    def disk_bytes(self) -> int:
        return self.feature_bytes + self.checkpoint_bytes + self.head_bytes

    def lines(self) -> Iterator[str]:
        yield f"{len(self.data.training):,} to learn from, and {len(self.data.held_out)} held out."
        yield from self.notes
        yield (
            f"The run needs {'at most' if self.prompts_used is None else 'about'} "
            f"{format_size(self.disk_bytes)} of disk: {format_size(self.feature_bytes)} of "
            f"features and {format_size(self.checkpoint_bytes)} of checkpoints until it ends, and "
            f"up to {format_size(self.head_bytes)} for the head."
        )

    def to_json(self) -> dict[str, Any]:
        parts = (False, self.data.training), (True, self.data.held_out)
        return {
            "prompts": len(self.data.training),
            "prompts_used": self.prompts_used,
            "disk_bytes": self.disk_bytes,
            "feature_bytes": self.feature_bytes,
            "checkpoint_bytes": self.checkpoint_bytes,
            "head_bytes": self.head_bytes,
            "examples": [
                each.case.to_json() | {"held_out": is_held_out}
                for is_held_out, part in parts
                for each in part
            ],
        }


def estimate_run(model: str, config: TrainConfig, corpus: Corpus, reporter: Reporter) -> Estimate:
    """A target that is on this machine is loaded, and timed for a moment. None is downloaded."""
    time_budget, target = TimeBudget(config.minutes), find_model_info(model, reporter)
    if not (isinstance(target.gguf, LocalModel) and has_torch()):
        return _upper_bound(target, config, corpus)
    plan = plan_training(model, config, corpus.sources, time_budget, reporter, DraftAccess.DISK)
    run = find_run(plan, corpus, reporter)
    agenda = make_agenda(run, plan, features_budget(plan, run.workspace), time_budget)
    with load_teacher(plan, run.data, reporter) as teacher:
        outlook = look_ahead(teacher, agenda, config, time_budget)
    notes = [*run.lines(), outlook.text]
    sizes = outlook.feature_bytes, *_sizes(plan.design, plan.target.shape.vocabulary)
    return Estimate(agenda.data, *sizes, notes, outlook.prompts_used)


def _upper_bound(target: ModelInfo, config: TrainConfig, corpus: Corpus) -> Estimate:
    shape, data = target.shape, split(corpus.sources, {})
    design = next(cheap_designs(shape.width, shape.vocabulary, target.bytes_read, config.width))
    rows = TEMPLATE_TOKENS + sum(
        text_bytes(each.case) / BYTES_A_TOKEN
        + len(each.case.turns) * replies * (config.max_tokens + 2 * SHARED_ROWS)
        for replies, part in ((MOST_REPLIES, data.training), (1, data.held_out))
        for each in part
    )
    features = int(min(config.disk, rows * row_type(EAGLE_TAPS * shape.width).itemsize))
    lacking = "PyTorch is installed" if not has_torch() else f"{target.name} is downloaded"
    note = f"Once {lacking}, this also says how much of the data and the disk the time allows."
    return Estimate(data, features, *_sizes(design, shape.vocabulary), [note])


def _sizes(design: Design, vocabulary: int) -> tuple[int, int]:
    return checkpoint_bytes(design, vocabulary), head_bytes(design, vocabulary)
