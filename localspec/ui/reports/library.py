"""The table of `localspec list`."""

from collections.abc import Sequence

from rich.table import Column, Table

from localspec.models.catalog.entries import Entry
from localspec.models.library.installed import Installed
from localspec.models.library.own_heads import OwnHead
from localspec.reporting import format_size
from localspec.ui.terminal.console import plain, simple_table


def library_table(
    installed: Sequence[Installed], heads: Sequence[OwnHead], available: Sequence[Entry]
) -> Table:
    table = simple_table(
        Column("Model", overflow="fold"),
        Column("Size", justify="right", no_wrap=True),
        Column("State", overflow="fold"),
    )
    for model in installed:
        state = "ready" if model.complete else "incomplete: pull it again"
        if model.complete and (checkpoint := model.checkpoint_bytes):
            state += f", converted from a {format_size(checkpoint)} checkpoint"
        size = format_size(model.model_bytes) if model.complete else ""
        table.add_row(plain(model.reference), size, state)
    for head in heads:
        how = "trained for" if head.origin == "trained" else "converted from"
        size, source = format_size(head.size), head.source or "a folder"
        table.add_row(plain(str(head.path)), size, plain(f"a head, {how} {source}"))
    for entry in available:
        table.add_row(plain(entry.name), "", plain(f"not downloaded: {entry.title}"), style="dim")
    return table
