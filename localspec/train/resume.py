"""Finding the earlier run that a command goes on with, and what has changed in its data since."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from localspec.models.gguf.digest import digest_of
from localspec.models.gguf.local import LocalModel
from localspec.models.presets import advised_settings
from localspec.reporting import Reporter, counted, first_few, format_size
from localspec.sampling import ReplySettings
from localspec.store.files import name_for
from localspec.store.home import shown
from localspec.train.config import TrainConfig
from localspec.train.data.corpus import Corpus
from localspec.train.data.features import Sample, stored_samples
from localspec.train.data.split import Data, source_of, split
from localspec.train.plan import TrainPlan
from localspec.train.workspace import RunRecord, Workspace, training_folder

_OF_THE_HEAD = ("--from", "--eagle", "--width")  # The features depend on all other settings.
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class ResumeState:
    """A new run has one too, with no `earlier` and nothing stored."""

    workspace: Workspace
    run: RunRecord
    earlier: RunRecord | None
    data: Data
    stored: list[Sample]
    kept: list[Sample]
    """These of the stored replies are to prompts that the data still holds."""

    @property
    def deleted(self) -> list[str]:
        """List the files that lost text which the checkpoint has learned, and gained none."""
        if self.earlier is None:
            return []
        before, now = self.earlier.sources, self.run.sources
        return [
            file
            for file, sources in self.earlier.files.items()
            if (set(sources) - now) & self.earlier.learned
            and set(self.run.files.get(file, ())) <= before
        ]

    def lines(self) -> Iterator[str]:
        if not self.stored:
            return
        yield f"Resuming, with {counted(len(self.kept), 'reply', 'replies')} already written."
        if self.earlier is None or (before := self.earlier.sources) == (now := self.run.sources):
            return
        gained = [file for file, sources in self.run.files.items() if not before >= set(sources)]
        lost = [file for file, sources in self.earlier.files.items() if not now >= set(sources)]
        touched = list(dict.fromkeys(gained + lost))
        kinds = {
            "New": [file for file in touched if file not in self.earlier.files],
            "Changed": [it for it in touched if it in self.earlier.files and it in self.run.files],
            "Gone": [file for file in touched if file not in self.run.files],
        }
        named = " ".join(f"{kind}: {file_names(files)}." for kind, files in kinds.items() if files)
        dropped = counted(len(self.stored) - len(self.kept), "reply", "replies")
        yield (
            f"The data has changed. {named} Of its prompts and passages, {len(now & before):,} are "
            f"as they were, {len(now - before):,} new and {len(before - now):,} gone"
            + f", with {dropped} to them" * (len(self.stored) > len(self.kept))
            + "."
        )


def describe_run(
    config: TrainConfig, plan: TrainPlan, corpus: Corpus, reporter: Reporter
) -> RunRecord:
    chosen = advised_settings(plan.target) | dict(config.options.settings)
    template = config.options.template
    settings: dict[str, object] = {
        "model file": _key_of(plan.target, "model file", reporter),
        "taps": plan.wiring.layers,
        "--system": plan.target.preset.system if config.system is None else config.system,
        "--chat-template": template and template.source,
        "--reasoning": chosen.pop("reasoning", None),
        "--max-tokens": chosen.pop("max_tokens"),
    }
    # At its defaults, sampling is as it was for a run that does not record it.
    if sampling := sorted(it for it in chosen.items() if it not in vars(ReplySettings()).items()):
        settings["sampling"] = sampling
    start = plan.start and _key_of(plan.start, "--from", reporter)
    settings |= {"--from": start, "--eagle": config.with_norms, "--width": config.width}
    files: dict[str, list[int]] = {}
    for source in corpus.sources:
        files.setdefault(str(source.file), []).append(source.id)
    return RunRecord(
        target=plan.target.reference,
        out=os.path.realpath(config.out),
        settings={name: name_for(ascii(value)) for name, value in settings.items()},
        paths=list(map(str, corpus.inputs.paths)),
        files=dict(sorted(files.items())),
    )


def _key_of(model: LocalModel, setting: str, reporter: Reporter) -> str:
    """Earlier releases knew a file by its fingerprint. That serves until the file changes."""
    fingerprint = model.header.fingerprint
    runs = [(each, run) for each in Workspace.stored() if (run := each.run)]
    old = [it for it in runs if it[1].settings.get(setting) == name_for(ascii(fingerprint))]
    is_same = all(setting == "--from" or run.target == model.reference for _, run in old)
    if old and is_same and all(each.is_newer_than(model.shards) for each, _ in old):
        return fingerprint
    return digest_of(model, reporter)


def new_workspace(run: RunRecord, config: TrainConfig, plan: TrainPlan) -> Workspace:
    start = (
        _key_of(plan.start, "--from", Reporter())
        if plan.start
        else (config.with_norms, config.width)
    )
    names = (name_for(ascii((run.settings, run.paths, number)), 12) for number in count())
    name = next(each for each in names if not (training_folder() / each).exists())
    return Workspace(name, name_for(ascii((start, run.out)), 16))


def find_resumption(run: RunRecord, new: Workspace, corpus: Corpus) -> ResumeState:
    """Take this head's own earlier run, or else the features of another head's. Change nothing."""
    workspace, earlier = new, None
    for each in sorted(Workspace.stored(), key=lambda each: each.head != new.head):
        if (other := each.run) and _continues(run, other, is_own=each.head == new.head):
            workspace = Workspace(each.features.name, new.head)
            earlier = (
                other if each.head == new.head else replace(other, learned=set(), replaces=False)
            )
            break
    if earlier:
        unanswered = (run.sources - earlier.sources) | (run.sources & earlier.unanswered)
        run = replace(
            run, unanswered=unanswered, learned=earlier.learned, replaces=earlier.replaces
        )
    stored = stored_samples(workspace.features)
    data = split(corpus.sources, {source_of(it.job): it.held_out for it in reversed(stored)})
    parts = {it.id: False for it in data.training} | {it.id: True for it in data.held_out}
    kept = [sample for sample in stored if parts.get(source_of(sample.job)) is sample.held_out]
    return ResumeState(workspace, run, earlier, data, stored, kept)


def _continues(run: RunRecord, other: RunRecord, *, is_own: bool) -> bool:
    """Going on drops the features that the data no longer needs, so most must be shared."""
    if set(run.differences(other)) - set(_OF_THE_HEAD):
        return False
    shared, before = len(run.sources & other.sources), len(other.sources)
    if is_own:
        return shared >= before / 2 or bool(shared and set(run.paths) & set(other.paths))
    return shared == before or (shared >= before / 2 and set(other.paths) <= set(run.paths))


def other_work(state: ResumeState) -> Iterator[str]:
    """Say what other work is stored, and why this command does not go on with it."""
    run, own, described = state.run, state.workspace, set[Path]()
    for each in Workspace.stored():
        is_shared = each.features == own.features
        if not (other := each.run) or (
            is_shared and (each.head == own.head or other.out != run.out)
        ):
            continue
        described.add(each.features)
        place = f"{format_size(each.size)} in {each.features}"
        if other.out == run.out:
            names = run.differences(other)
            what = f"another {' and '.join(names)}" if names else "other data"
            yield f"An earlier run for this head had {what}. Its command can go on from {place}."
        else:
            yield f"The run for {other.out}, on {other.target}, can go on from {place}."
    for folder in sorted(training_folder().glob("*/")):
        if folder not in (*described, own.features):
            size = format_size(Workspace(folder.name, "").size)
            yield f"A run on other data or with other settings has {size} in {folder}."


def file_names(files: Sequence[str]) -> str:
    return first_few([shown(Path(file)) for file in files], _NAMES_SHOWN)
