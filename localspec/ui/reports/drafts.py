"""The report of `localspec drafts`."""

from collections.abc import Sequence

from rich.table import Column

from localspec.drafters.kinds.lookup import LOOKUP
from localspec.drafters.search import Finding
from localspec.models.info import ModelInfo
from localspec.plan.speed.plain import Range
from localspec.reporting import format_size, shell_command
from localspec.ui.terminal.console import make_report_console, plain, print_command, simple_table

_ESTIMATED = "Speeds are estimated, with lookup, from prose to copied code. `bench` measures them."


def chat_command(target: str, finding: Finding) -> str:
    drafts = dict.fromkeys((finding.draft, LOOKUP))
    return shell_command(
        ["localspec", "chat", target, *(w for it in drafts for w in ("--draft", it))]
    )


def show_drafters(
    target: ModelInfo, ranked: Sequence[tuple[Finding, Range]], others: Sequence[Finding]
) -> None:
    console = make_report_console()
    console.print(plain(f"These draft for {target.name}, the fastest first:", "bold"))
    for finding, gain in ranked:
        size = f", {format_size(finding.size)}" if finding.size else ""
        doubt = "" if finding.checked else "; only dimensions were compared"
        head = f"{finding.head} head, " if finding.head else ""
        if finding.other_vocabulary:
            head += "another vocabulary, "
        flag = plain(
            f"  {gain.low:.1f}–{gain.high:.1f}×  " + shell_command(["--draft", finding.draft])
        )
        # On one line, so that a long path can be copied.
        console.print(flag, plain(f"({head}{finding.origin}{size}{doubt})", "dim"), soft_wrap=True)
    console.print(_ESTIMATED, style="dim")
    print_command(console, chat_command(target.reference, ranked[0][0]))
    if others:
        table = simple_table(
            *(Column(heading, overflow="fold") for heading in ("Does not work", "From", "Why"))
        )
        for finding in others:
            table.add_row(plain(finding.name), finding.origin, plain(str(finding.problem)))
        console.line()
        console.print(table)
