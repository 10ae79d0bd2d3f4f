"""From --draft values to checked drafters, before anything is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from localspec.errors import LocalspecError
from localspec.models.checked import HEAD_KINDS
from localspec.models.local import LocalModel
from localspec.models.pairing import TokenMap, match_vocabularies
from localspec.models.resolve import catalog_entry, obtain
from localspec.models.shape import Shape
from localspec.reporting import Reporter

AUTO, NONE, LOOKUP, MTP = METHODS = ("auto", "none", "lookup", "mtp")


@dataclass(frozen=True)
class DraftModel:
    model: LocalModel
    token_map: TokenMap | None
    required: bool
    """Named by the user, so failing to load it is an error. `auto` goes on without it."""


@dataclass(frozen=True)
class Drafting:
    choices: tuple[str, ...] = (NONE,)
    """--draft values that give this plan again, from any folder."""
    lookup: bool = False
    models: tuple[DraftModel, ...] = ()
    length: int | None = None
    """Fixed, or None to leave it to the scheduler."""


def split_choices(choices: Sequence[str]) -> tuple[set[str], list[str]]:
    """(methods, model references)"""
    methods = {choice.lower() for choice in choices} & set(METHODS)
    references = [choice for choice in choices if choice.lower() not in METHODS]
    if NONE in methods and (references or len(methods) > 1):
        raise LocalspecError(
            "--draft none cannot go with another drafter.", "Give one or the other."
        )
    return methods, references


def auto_drafts(target: str, shape: Shape) -> tuple[str, ...]:
    """The models that `auto` tries, best first."""
    entry = catalog_entry(target)
    return entry.drafts if entry and not shape.recurrent else ()


def head_refusal(kind: str) -> str:
    return f"This version cannot draft with {HEAD_KINDS[kind]} heads."


def head_error(kind: str) -> LocalspecError:
    return LocalspecError(head_refusal(kind), "Use --draft auto, lookup or a model.")


def plan_drafting(
    target: LocalModel, choices: Sequence[str], reporter: Reporter, *, length: int | None = None
) -> Drafting:
    methods, references = split_choices(choices)
    if MTP in methods:
        raise head_error(MTP)
    if NONE in methods:
        return Drafting()

    named = [_pair(target, reference, reporter, required=True) for reference in references]
    found = _best_known(target, reporter) if AUTO in methods else []
    models = {draft.model.header.fingerprint: draft for draft in (*found, *named)}
    return Drafting(
        choices=(*sorted(methods), *(draft.model.reference for draft in named)),
        lookup=bool(methods),
        models=tuple(models.values()),
        length=length,
    )


def _best_known(target: LocalModel, reporter: Reporter) -> list[DraftModel]:
    for reference in auto_drafts(target.reference, target.shape):
        try:
            return [_pair(target, reference, reporter, required=False)]
        except LocalspecError as error:
            reporter.notice(f"Going on without the draft {reference}. {error}")
    return []


def _pair(target: LocalModel, reference: str, reporter: Reporter, *, required: bool) -> DraftModel:
    model = obtain(reference, reporter)
    return DraftModel(model, match_vocabularies(target, model), required)
