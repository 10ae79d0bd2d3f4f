"""The ways of decoding that a benchmark compares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from localspec.errors import LocalspecError
from localspec.plan.candidate import Candidate
from localspec.plan.draft_search import drafts_on_disk
from localspec.plan.drafting import AUTO, LOOKUP, NONE, Drafting, DraftModel, plan_drafting
from localspec.plan.launch import Launch
from localspec.plan.room import check_room
from localspec.reporting import Reporter

_MOST_FOUND_DRAFTS = 2  # Each adds a quarter to the default run.


@dataclass(frozen=True)
class Method:
    name: str
    drafting: Drafting

    @property
    def flags(self) -> list[str]:
        """That make `chat` decode this way."""
        flags = [word for choice in self.drafting.choices for word in ("--draft", choice)]
        length = self.drafting.length
        return flags if length is None else [*flags, "--draft-tokens", str(length)]

    @property
    def is_one_model(self) -> bool:
        return len(self.drafting.models) == 1 and not self.drafting.lookup


PLAIN = Method(NONE, Drafting())


def each_drafter(launch: Launch, reporter: Reporter) -> list[Method]:
    """Plain decoding, each drafter alone, and what `chat` would do with the same flags."""
    asked, methods = launch.drafting, [PLAIN]
    if not asked.is_on:
        return methods
    if asked.lookup:
        methods.append(Method(LOOKUP, replace(asked, choices=(LOOKUP,), models=())))
    found = _found_drafts(launch, reporter) if asked.choices == (AUTO,) else []
    for draft in (*asked.models, *found):
        name, taken = draft.model.name, {AUTO, LOOKUP, *(method.name for method in methods)}
        alone = Drafting((draft.model.reference,), False, (draft,), asked.length)
        methods.append(Method(f"{name} ({len(methods)})" if name in taken else name, alone))
    if AUTO in asked.choices or len(asked.models) + asked.lookup > 1:
        methods.append(_as_asked(asked))
    return methods


def at_lengths(launch: Launch, lengths: Sequence[int]) -> list[Method]:
    """Plain decoding, what `chat` would do, and the same drafters with the scheduler off."""
    if not launch.drafting.is_on:
        return [PLAIN]
    asked = launch.drafting
    fixed = [
        Method(f"{length} a step", replace(asked, length=length))
        for length in lengths
        if length != asked.length
    ]
    return [PLAIN, _as_asked(asked), *fixed]


def _as_asked(drafting: Drafting) -> Method:
    names = [*(draft.model.name for draft in drafting.models), *[LOOKUP] * drafting.lookup]
    return Method(AUTO if drafting.choices == (AUTO,) else " + ".join(names), drafting)


def _found_drafts(launch: Launch, reporter: Reporter) -> list[DraftModel]:
    """The smallest of those on this machine that fit beside the others. Nothing is downloaded."""
    target, loaded, found = launch.target, launch.drafting.models, list[DraftModel]()
    left_out = []
    for finding in drafts_on_disk(Candidate.read(target), reporter):
        try:
            (draft,) = plan_drafting(target, [finding.draft], reporter).models
            if draft.key in {each.key for each in (*loaded, *found)}:
                continue
            together = replace(launch.drafting, models=(*loaded, *found, draft))
            check_room(target, together, launch.settings)
        except LocalspecError:
            left_out.append(finding.name)
            continue
        if len(found) < _MOST_FOUND_DRAFTS:
            found.append(draft)
        else:
            left_out.append(finding.name)
    if left_out:
        reporter.notice(f"Leaving out {', '.join(left_out)}. --draft MODEL measures any one.")
    return found
