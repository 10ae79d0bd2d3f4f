"""What to open when no MODEL is named."""

from dataclasses import replace
from pathlib import Path

from localspec.models.catalog import load_catalog
from localspec.models.reference import parse_reference
from localspec.plan.drafting import AUTO
from localspec.plan.hardware.choose import choose_machine
from localspec.plan.planner import Planner
from localspec.plan.ranking import Ranked, rank
from localspec.plan.settings import Wish
from localspec.reporting import Reporter, format_size
from localspec.store import last_pair

_OFFERED_PLANS = 4


def last_or_chosen(wish: Wish, reporter: Reporter) -> tuple[str, list[str]]:
    """A MODEL and its --draft values."""
    return _last(reporter) or _choose(wish, reporter)


def _last(reporter: Reporter) -> tuple[str, list[str]] | None:
    if (last := last_pair.recall()) is None:
        return None
    model, drafts = last
    files = [parse_reference(name) for name in (model, *drafts)]
    if gone := [file for file in files if isinstance(file, Path) and not file.exists()]:
        reporter.notice(f"The last chat used {gone[0]}, which is gone.")
        return None
    return last


def _choose(wish: Wish, reporter: Reporter) -> tuple[str, list[str]]:
    """Only a person may pick a large download, so --yes takes the starter."""
    catalog = load_catalog()
    starter = catalog.entry(catalog.starter)
    if reporter.assume_yes or not reporter.can_ask:
        reporter.confirm(f"start with {starter.name} ({starter.title}) and its draft")
        return starter.name, [AUTO]
    planner = Planner(choose_machine(wish, Reporter()))
    ranking = rank(planner, replace(wish, drafts=(AUTO,)))
    offered = [ranked for ranked in ranking if ranked.entry is not starter][:_OFFERED_PLANS]
    options = [f"Start with {starter.name} ({starter.title}): small, and quick to fetch"]
    options += map(_offer, offered)
    choice = reporter.choose("Which model? After the starter come the best fits here.", options)
    if choice == 0:
        return starter.name, [AUTO]
    setup = offered[choice - 1].plan.setup
    return setup.target.reference, list(setup.choices)


def _offer(ranked: Ranked) -> str:
    plan, setup = ranked.plan, ranked.plan.setup
    download = sum(model.weights.total for model in (setup.target, *setup.drafts))
    speed = (plan.speculative or plan.plain).range
    return f"{setup.target.reference}: {format_size(download)}, about {speed} tokens/s"
