"""What to open when no MODEL is named."""

from pathlib import Path

from localspec.models.catalog import load_catalog
from localspec.models.reference import parse_reference
from localspec.plan.drafting import AUTO
from localspec.reporting import Reporter
from localspec.store import last_pair


def last_or_starter(reporter: Reporter) -> tuple[str, list[str]]:
    """A MODEL and its --draft values."""
    if last := last_pair.recall():
        model, drafts = last
        files = [parse_reference(name) for name in (model, *drafts)]
        gone = [file for file in files if isinstance(file, Path) and not file.exists()]
        if not gone:
            return last
        reporter.notice(f"The last chat used {gone[0]}, which is gone.")
    catalog = load_catalog()
    starter = catalog.entry(catalog.starter)
    reporter.confirm(f"start with {starter.name} ({starter.title}) and its draft")
    return starter.name, [AUTO]
