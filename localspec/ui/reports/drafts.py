"""The report of `localspec drafts`."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column

from localspec.drafters.search import Finding
from localspec.reporting import format_size, shell_command
from localspec.ui.terminal.console import plain, simple_table


def show_drafters(console: Console, target: str, findings: Sequence[Finding]) -> None:
    working = [finding for finding in findings if finding.problem is None]
    console.print(plain(f"These draft for {target}:", "bold"))
    for finding in working:
        size = f", {format_size(finding.size)}" if finding.size else ""
        doubt = "" if finding.checked else "; only dimensions were compared"
        head = f"{finding.head} head, " if finding.head else ""
        head += "another vocabulary, " * finding.other_vocabulary
        flag = plain("  " + shell_command(["--draft", finding.draft]))
        # On one line, so that a long path can be copied.
        console.print(flag, plain(f"({head}{finding.origin}{size}{doubt})", "dim"), soft_wrap=True)
    if others := findings[len(working) :]:
        table = simple_table(
            *(Column(heading, overflow="fold") for heading in ("Does not work", "From", "Why"))
        )
        for finding in others:
            table.add_row(plain(finding.name), finding.origin, plain(str(finding.problem)))
        console.line()
        console.print(table)
