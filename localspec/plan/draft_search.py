"""Every drafter that can be found for a target, and why each does not work, if it does not."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.models.checked import HEAD_KINDS, MTP, head_kind
from localspec.models.filenames import draft_kind_by_name, model_stem, shard_names
from localspec.models.header import read_header
from localspec.models.heads import head_title
from localspec.models.hub import Repository
from localspec.models.library import installed_models
from localspec.models.local import LocalModel, find_shards, open_model
from localspec.models.on_disk import FoundFile, files_of_other_programs, files_under
from localspec.models.reference import parse_reference
from localspec.models.resolve import catalog_entry, where_to_look
from localspec.models.vetting import describe_other_kind
from localspec.plan.candidate import Candidate
from localspec.plan.draft_choice import check_draft, find_draft
from localspec.plan.drafting import LOOKUP
from localspec.plan.heads import catalog_heads, has_inner_head, heads_trained_for
from localspec.plan.speed.plain import bytes_read
from localspec.reporting import GIB, Reporter

MODEL, OTHER = "model", "other"
_OURS, _CATALOG, _TRAINED = "downloaded", "catalog", "trained here"
_LARGEST_SHARE = 0.5  # of the target's work for a token. Beyond it even right guesses gain little.


@dataclass(frozen=True)
class Finding:
    name: str
    draft: str
    """The --draft value."""
    kind: str
    """lookup, model, a kind of head, or other."""
    origin: str
    size: int | None = None
    problem: str | None = None
    checked: bool = True
    """False if only dimensions could be compared, for want of a header."""
    head: str | None = None
    """The kind and version of a head that works, such as "EAGLE 3.1"."""


def find_drafters(target: Candidate, reporter: Reporter) -> list[Finding]:
    """Those that work come first."""
    found = [Finding(LOOKUP, LOOKUP, LOOKUP, "built in", 0), *_inside(target, reporter)]
    found += [*_in_catalog(target, reporter), *_in_repository(target, reporter)]
    found += _on_disk(target, reporter)
    distinct: dict[str, Finding] = {}
    for finding in found:
        distinct.setdefault(finding.draft, finding)
    return sorted(distinct.values(), key=lambda finding: finding.problem is not None)


def drafts_on_disk(target: Candidate, reporter: Reporter) -> list[Finding]:
    """The models and heads on this machine that work, the smallest first."""
    working = [finding for finding in _on_disk(target, reporter) if finding.problem is None]
    return sorted(working, key=lambda finding: finding.size or 0)


def _inside(target: Candidate, reporter: Reporter) -> Iterator[Finding]:
    name, size = "its own MTP head", target.weights.unused or None
    listed = Finding(name, MTP, MTP, "its file", size)
    if has_inner_head(target):
        yield _judge_named(target, listed, reporter)
    elif target.gguf and target.gguf.header.number("nextn_predict_layers"):
        yield replace(listed, problem="Its header declares MTP layers, but not their weights.")


def _in_catalog(target: Candidate, reporter: Reporter) -> Iterator[Finding]:
    for head in catalog_heads(target):
        listed = Finding(head.file, head.reference, head.kind, _CATALOG, round(head.gib * GIB))
        yield _judge_named(target, listed, reporter)
    entry = catalog_entry(target.reference)
    for reference in entry.drafts if entry else ():
        yield _judge_named(target, Finding(reference, reference, MODEL, _CATALOG), reporter)


def _in_repository(target: Candidate, reporter: Reporter) -> Iterator[Finding]:
    reference = parse_reference(target.reference)
    if isinstance(reference, Path) or (source := where_to_look(reference)[1][0]).format != "gguf":
        return
    repository = Repository(source.repo, reference.revision)
    if repository.failure:
        reporter.notice(f"{repository.failure.cause} Its sidecars may be missing from this list.")
    for name in dict.fromkeys(shard_names(name)[0] for name in repository.names):
        if kind := draft_kind_by_name(name):
            size = repository.sizes.get(name)
            listed = Finding(name, f"{source.repo}:{name}", kind, "its repository", size)
            yield _judge_named(target, listed, reporter)


def _on_disk(target: Candidate, reporter: Reporter) -> Iterator[Finding]:
    ours = [model for model in installed_models() if model.complete]
    trained = [Path(head.path) for head in heads_trained_for(target)]
    files = [FoundFile(model_stem(path.name), path, _TRAINED) for path in trained]
    files += [FoundFile(model.reference, model.shards[0], _OURS) for model in ours]
    seen = set()
    if isinstance(target.gguf, LocalModel):
        seen.add(os.path.realpath(target.gguf.shards[0]))
        files += files_under(target.gguf.shards[0].parent, "its folder", recursive=False)
    files += files_of_other_programs()
    with reporter.task("Reading the models on this machine") as advance:
        for done, file in enumerate(files):
            advance(done / len(files))
            if (real := os.path.realpath(file.path)) not in seen:
                seen.add(real)
                yield _judge_file(target, file)


def _judge_named(target: Candidate, listed: Finding, reporter: Reporter) -> Finding:
    try:
        draft = find_draft(target, listed.draft, reporter)
    except LocalspecError as error:
        return replace(listed, problem=_reason(error))
    return _judge_working(target, draft, listed if draft.head else replace(listed, name=draft.name))


def _judge_file(target: Candidate, file: FoundFile) -> Finding:
    name, path, origin = file
    size = path.stat().st_size if os.path.exists(path) else None  # noqa: PTH110
    try:
        model = open_model(path, name if origin == _OURS else None, as_draft=True)
    except LocalspecError as error:
        return Finding(name, str(path), OTHER, origin, size, _other_kind(path) or error.cause)
    kind = head_kind(model.header, model.tensors) or MODEL
    listed = Finding(name, model.reference, kind, origin, size)
    try:
        draft = check_draft(target, Candidate.read(model))
    except LocalspecError as error:
        return replace(listed, problem=_reason(error))
    return _judge_working(target, draft, listed)


def _judge_working(target: Candidate, draft: Candidate, listed: Finding) -> Finding:
    share = bytes_read(draft.shape, draft.weights) / bytes_read(target.shape, target.weights)
    problem = title = None
    if draft.head:
        title = head_title(draft.gguf) if draft.gguf else HEAD_KINDS[draft.head.kind]
    elif share > _LARGEST_SHARE:
        problem = f"It is too large to pay: a guess costs {share:.0%} of a step of the target."
    return replace(
        listed,
        draft=draft.reference,
        kind=draft.head.kind if draft.head else MODEL,
        size=draft.weights.total or None,
        problem=problem,
        head=title,
        checked=bool(target.gguf and draft.gguf)
        or listed.origin == _CATALOG
        or listed.draft == MTP,
    )


def _reason(error: LocalspecError) -> str:
    """Without the two names, which the listing gives."""
    reason = re.sub(r"^.* cannot draft( for .*?)?: ", "", error.cause, count=1)
    return reason if reason == error.cause else reason[0].upper() + reason[1:]


def _other_kind(path: Path) -> str | None:
    """What the file is, if it is whole but no model."""
    try:
        header = read_header(find_shards(path)[0])
    except (LocalspecError, OSError):
        return None
    description = describe_other_kind(header, header.tensors)
    return description and f"It is {description}."
