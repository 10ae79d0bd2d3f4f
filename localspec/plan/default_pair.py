"""What to open when no MODEL is named."""

from typing import TYPE_CHECKING

from localspec.config import LoadConfig
from localspec.drafters.request import AUTO, METHODS, DraftRequest
from localspec.models.catalog.entries import load_catalog
from localspec.models.names import resolve
from localspec.reporting import Reporter, format_size
from localspec.store import last_pair

if TYPE_CHECKING:  # A chat through a server plans nothing, and starts sooner without the planner.
    from localspec.plan.fit.ranking import Ranked

_OFFERED_PLANS = 4


def choose_pair(
    model: str | None,
    drafts: list[str] | None,
    length: int | None,
    config: LoadConfig,
    reporter: Reporter,
) -> tuple[str, DraftRequest]:
    """Without a MODEL, take the last pair or ask for one. Its drafters give way to --draft."""
    if model is None:
        model, its_drafts = _last(reporter) or _choose(length, config, reporter)
        drafts = drafts or its_drafts
    return model, DraftRequest.parse(drafts or None, length)


def _last(reporter: Reporter) -> tuple[str, list[str]] | None:
    if (last := last_pair.recall()) is None:
        return None
    model, drafts = last
    files = [resolve(name).path for name in (model, *drafts) if name not in METHODS]
    if gone := [file for file in files if file and not file.exists()]:
        reporter.notice(f"The last chat used {gone[0]}, which is gone.")
        return None
    return last


def _choose(length: int | None, config: LoadConfig, reporter: Reporter) -> tuple[str, list[str]]:
    """Only a person may pick a large download, so --yes takes the starter."""
    from localspec.plan.fit.ranking import best_of_each_family, rank
    from localspec.plan.hardware.choose import this_machine

    catalog = load_catalog()
    starter = catalog.entry(catalog.starter)
    if reporter.assume_yes or not reporter.can_ask:
        reporter.confirm(f"start with {starter.name} ({starter.title}) and its draft")
        return starter.name, [AUTO]
    ranking = rank(DraftRequest(length=length), config, this_machine(config, Reporter()))
    others = [ranked for ranked in best_of_each_family(ranking) if ranked.entry is not starter]
    offered = others[:_OFFERED_PLANS]
    options = [f"Start with {starter.name} ({starter.title}): small, and quick to fetch"]
    options += map(_offer, offered)
    choice = reporter.choose("Which model? After the starter come the best fits here.", options)
    if choice == 0:
        return starter.name, [AUTO]
    plan = offered[choice - 1].estimate.plan
    return plan.target.reference, plan.drafters.request.values


def _offer(ranked: "Ranked") -> str:
    from localspec.plan.speed.plain import round_speed

    estimate, plan = ranked.estimate, ranked.estimate.plan
    speed = round_speed((estimate.speculative or estimate.plain).range.middle)
    return f"{plan.target.reference}: {format_size(plan.download_bytes)}, about {speed} tokens/s"
