"""The table of `localspec list`."""

from collections.abc import Sequence

from rich import box
from rich.table import Column, Table

from localspec.models.catalog import Entry
from localspec.models.library import Installed
from localspec.reporting import format_size
from localspec.ui.terminal import plain


def library_table(installed: Sequence[Installed], available: Sequence[Entry]) -> Table:
    table = Table(
        Column("Model", overflow="fold"),
        Column("Size", justify="right", no_wrap=True),
        Column("State", overflow="fold"),
        box=box.SIMPLE_HEAD,
        show_edge=False,
    )
    for model in installed:
        state = "ready" if model.complete else "incomplete: pull it again"
        if model.complete and (checkpoint := model.checkpoint_bytes):
            state += f", converted from a {format_size(checkpoint)} checkpoint"
        size = format_size(model.model_bytes) if model.complete else ""
        table.add_row(plain(model.reference), size, state)
    for entry in available:
        table.add_row(plain(entry.name), "", plain(f"not downloaded: {entry.title}"), style="dim")
    return table
