"""The ways of decoding that a benchmark compares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from localspec.drafters.kinds.lookup import LOOKUP
from localspec.drafters.request import AUTO, NONE, DraftPlan
from localspec.drafters.resolve import DraftAccess, find_drafter
from localspec.drafters.search import drafts_on_disk
from localspec.drafters.spec import DrafterSpec
from localspec.errors import LocalspecError
from localspec.plan.headroom import added_bytes, check_headroom
from localspec.plan.load_plan import LoadPlan
from localspec.reporting import Reporter

FIXED_LENGTH = 3
"""A sweep also runs this fixed length, since a policy's acceptance reflects what it chose."""
_MOST_FOUND_DRAFTS = 2  # Each adds a quarter to the default run.


@dataclass(frozen=True)
class Method:
    name: str
    drafters: DraftPlan

    def info(self, plan: LoadPlan, loaded: tuple[str, ...]) -> "MethodInfo":
        flags = tuple(self.drafters.request.flags())
        return MethodInfo(self.name, flags, loaded, added_bytes(plan, self.drafters))


@dataclass(frozen=True)
class MethodInfo:
    """This is what a report says of a method, or of another server."""

    name: str
    flags: tuple[str, ...] = ()
    drafters: tuple[str, ...] = ()
    added_bytes: int = 0
    server: str | None = None
    """This is the model that another server ran."""


PLAIN = Method(NONE, DraftPlan())


def each_drafter(plan: LoadPlan, reporter: Reporter) -> list[Method]:
    """List plain decoding, each drafter alone, and what `chat` would do with the same flags."""
    asked, methods = plan.drafters, [PLAIN]
    if not asked.is_on:
        return methods
    if asked.lookup:
        methods.append(Method(LOOKUP, DraftPlan.of(lookup=True, length=asked.length)))
    found = _found_drafts(plan, reporter) if asked.request.is_auto else []
    for spec in (*asked.specs, *found):
        taken = {AUTO, LOOKUP, *(method.name for method in methods)}
        name = f"{spec.name} ({len(methods)})" if spec.name in taken else spec.name
        methods.append(Method(name, DraftPlan.of(spec, length=asked.length)))
    if AUTO in asked.request.methods or len(asked.names) > 1:
        methods.append(_as_asked(asked))
    return methods


def at_lengths(asked: DraftPlan, lengths: Sequence[int]) -> list[Method]:
    """List plain decoding, what `chat` would do, and the same drafters at fixed draft lengths."""
    others = (length for length in lengths if length != asked.length)
    fixed = [Method(f"{length} a step", asked.with_length(length)) for length in others]
    return [PLAIN, _as_asked(asked), *fixed] if asked.is_on else [PLAIN]


def _as_asked(drafters: DraftPlan) -> Method:
    return Method(AUTO if drafters.request.is_auto else " + ".join(drafters.names), drafters)


def _found_drafts(plan: LoadPlan, reporter: Reporter) -> list[DrafterSpec]:
    """Return the smallest drafters on this machine that fit beside the others."""
    loaded, found, left_out = plan.drafters.specs, list[DrafterSpec](), []
    for finding in drafts_on_disk(plan.target, reporter):
        try:
            spec = find_drafter(plan.target, finding.draft, DraftAccess.DISK, reporter)
            if spec.key in {each.key for each in (*loaded, *found)}:
                continue
            check_headroom(plan, replace(plan.drafters, specs=(*loaded, *found, spec)))
        except LocalspecError:
            left_out.append(finding.name)
            continue
        if len(found) < _MOST_FOUND_DRAFTS:
            found.append(spec)
        else:
            left_out.append(finding.name)
    if left_out:
        reporter.notice(f"Leaving out {', '.join(left_out)}. --draft MODEL measures any one.")
    return found
