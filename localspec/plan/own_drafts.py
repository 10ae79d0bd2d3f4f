"""Drafters by their expected speed, and what `auto` finds for a model of the user's own."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from localspec.drafters.kinds.lookup import LOOKUP
from localspec.drafters.request import AUTO
from localspec.drafters.resolve import heads_trained_for
from localspec.drafters.search import Finding, drafts_to_fetch, small_drafts_on_disk
from localspec.drafters.spec import DrafterSpec
from localspec.errors import LocalspecError
from localspec.models.gguf.local import LocalModel
from localspec.models.gguf.weights import quant_bits
from localspec.plan.load_plan import LoadPlan
from localspec.plan.planner import Planner, estimated_gain
from localspec.plan.speed.plain import Range
from localspec.reporting import Reporter, format_size, shell_command

_FEWEST_BITS, _DAMAGED_SHARE = 4, 0.8  # A small model keeps so much of its gain with fewer bits.
_UNTUNED_SHARE = 0.8  # for a base model, which does not write as a chat model does
_WORTH_A_DOWNLOAD = 1.1


def _gain_with(plan: LoadPlan, spec: DrafterSpec | None) -> Range:
    """Estimate the gain over plain decoding, beside lookup. None stands for lookup alone."""
    drafters = replace(plan.drafters, specs=(spec,) if spec else (), lookup=True)
    gain = estimated_gain(Planner().place(replace(plan, drafters=drafters)).plan)
    if spec is None or spec.kind != "model":
        return gain
    share = _DAMAGED_SHARE if quant_bits(spec.info.quant) < _FEWEST_BITS else 1.0
    gguf, target = spec.info.gguf, plan.target.gguf
    if gguf and target and target.chat_template and not gguf.chat_template:
        share *= _UNTUNED_SHARE
    return Range(*(1 + share * (each - 1) for each in gain))


def fastest_first(plan: LoadPlan, findings: Iterable[Finding]) -> list[tuple[Finding, Range]]:
    """Rank the drafters that work. Of two that are equal, the one that reads less comes first."""
    gains = [(each, _gain_with(plan, each.spec)) for each in findings if each.problem is None]
    return sorted(
        gains, key=lambda it: (-it[1].middle, it[0].spec.info.bytes_read if it[0].spec else 0)
    )


def with_draft_on_disk(
    plan: LoadPlan, planner: Planner, reporter: Reporter | None = None, *, besides: str = ""
) -> LoadPlan:
    """Take the fastest drafter on this machine that loads and fits, if `auto` knows of none.

    A head that was trained here gives way to another drafter only if the head lost its evaluation.
    """
    drafters = plan.drafters
    is_auto = AUTO in drafters.request.methods and drafters.is_on
    if not (is_auto and isinstance(plan.target.gguf, LocalModel)):
        return plan
    losers = {head.path for head in heads_trained_for(plan.target) if head.trails}
    if drafters.request.references or any(it.info.reference not in losers for it in drafters.specs):
        return plan
    found = (it for it in small_drafts_on_disk(plan.target) if it.draft not in {*losers, besides})
    for finding, _ in fastest_first(plan, found):
        assert finding.spec is not None
        drafted = plan.with_specs(finding.spec)
        with suppress(LocalspecError):  # `localspec drafts` says what is wrong with it.
            if planner.fits(drafted):
                plan = drafted
                break
    if reporter and not plan.target.entry:
        _suggest_download(plan, drafts_to_fetch(plan.target), reporter)
    return plan


def _suggest_download(plan: LoadPlan, findings: Sequence[Finding], reporter: Reporter) -> None:
    own, now = plan.drafters.specs, _gain_with(plan, next(iter(plan.drafters.specs), None))
    for finding, gain in fastest_first(plan, findings):
        assert finding.spec is not None
        drafted = plan.with_specs(finding.spec)
        if gain.middle >= _WORTH_A_DOWNLOAD * now.middle and Planner().fits(drafted):
            flags = shell_command(["--draft", finding.draft, "--draft", LOOKUP])
            state = f"{own[0].name} drafts" if own else "No draft for it is on this machine"
            reporter.notice(
                f"{state}. {flags} downloads {format_size(finding.size or 0)}, and may be faster."
            )
            return
