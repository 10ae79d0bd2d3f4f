"""From --draft values to checked drafters, before anything is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from localspec.errors import LocalspecError, SourceUnavailableError
from localspec.models.checked import MTP
from localspec.models.drafts import unconverted
from localspec.models.filenames import is_gguf_name
from localspec.models.head_pairing import check_head
from localspec.models.heads import HeadSpec
from localspec.models.library import forget_sidecar
from localspec.models.local import LocalModel
from localspec.models.pairing import TokenMap, match_vocabularies
from localspec.models.resolve import catalog_entry, obtain, open_if_here
from localspec.plan.candidate import Candidate
from localspec.plan.draft_choice import auto_drafts, best_mtp_head, find_draft
from localspec.reporting import Reporter

AUTO, NONE, LOOKUP = "auto", "none", "lookup"
METHODS = (AUTO, NONE, LOOKUP, MTP)


@dataclass(frozen=True)
class DraftModel:
    """A smaller model, or a head. For a head inside the target, `model` has the target's files."""

    model: LocalModel
    token_map: TokenMap | None
    head: HeadSpec | None = None

    @property
    def is_inside(self) -> bool:
        return self.head is not None and self.head.inside

    @property
    def key(self) -> str:
        return self.model.header.fingerprint + " mtp" * self.is_inside


@dataclass(frozen=True)
class Drafting:
    choices: tuple[str, ...] = (NONE,)
    """--draft values that give this plan again, from any folder."""
    lookup: bool = False
    models: tuple[DraftModel, ...] = ()
    length: int | None = None
    """Fixed, or None to leave it to the scheduler."""

    @property
    def is_on(self) -> bool:
        return self.length != 0 and bool(self.lookup or self.models)


def split_choices(choices: Sequence[str]) -> tuple[set[str], list[str]]:
    """(methods, model references)"""
    methods = {choice.lower() for choice in choices} & set(METHODS)
    references = [choice for choice in choices if choice.lower() not in METHODS]
    if NONE in methods and (references or len(methods) > 1):
        raise LocalspecError(
            "--draft none cannot go with another drafter.", "Give one or the other."
        )
    return methods, references


def plan_drafting(
    target: LocalModel, choices: Sequence[str], reporter: Reporter, *, length: int | None = None
) -> Drafting:
    methods, references = split_choices(choices)
    if NONE in methods:
        return Drafting()
    read = Candidate.read(target)
    mtp = [best_mtp_head(read)] if MTP in methods else []
    by_method = [_pair(target, read, each, reporter) for each in mtp]
    named = [_pair(target, read, each, reporter) for each in references]
    found = _best_known(target, read, reporter) if AUTO in methods else []
    return Drafting(
        choices=(*sorted(methods), *(draft.model.reference for draft in named)),
        lookup=bool(methods & {AUTO, LOOKUP}),
        models=tuple({draft.key: draft for draft in (*found, *by_method, *named)}.values()),
        length=length,
    )


def _best_known(target: LocalModel, read: Candidate, reporter: Reporter) -> list[DraftModel]:
    for reference in auto_drafts(read):
        try:
            return [_pair(target, read, reference, reporter)]
        except LocalspecError as error:
            reporter.notice(f"Going on without the draft {reference}. {error}")
    return []


def _pair(target: LocalModel, read: Candidate, reference: str, reporter: Reporter) -> DraftModel:
    """`read` is the target as the planner sees it."""
    if reference == MTP:
        model = replace(target, name=MTP, reference=MTP)
    elif not (model := _fetch(read, reference, reporter)).is_head:
        return DraftModel(model, match_vocabularies(target, model))
    return DraftModel(model, None, check_head(model, target.name, target.shape, target))


def _fetch(target: Candidate, reference: str, reporter: Reporter) -> LocalModel:
    """What may be a head is checked before it is downloaded or converted."""
    if source := unconverted(reference, target.shape.layers):
        check_head(source.preview(target.shape.layers), target.name, target.shape, target.gguf)
        return source.convert(target.shape.layers, reporter)
    if here := open_if_here(reference, as_draft=True):
        return here
    if is_gguf_name(reference) or not catalog_entry(reference):
        try:
            find_draft(target, reference, reporter, prefer_header=True)
        except SourceUnavailableError:
            pass  # Fetching it explains that.
        except LocalspecError:
            forget_sidecar(target.reference, reference)
            raise
    return obtain(reference, reporter, as_draft=True)
