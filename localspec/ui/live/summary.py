"""Figures after the fact: the line for a reply, and the table of /stats."""

import math
from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from localspec.engine.events import Finished, Statistics
from localspec.reporting import counted
from localspec.ui.terminal.console import plain, simple_table

_ENDINGS = {
    "interrupted": "stopped",
    "max_tokens": "cut off by max-tokens",
    "context": "cut off by the context",
}


def summary_line(finished: Finished, width: float = math.inf, context: int | None = None) -> Text:
    """On a narrow terminal, the least important figures are the first to go."""
    statistics, rate = finished.statistics, finished.statistics.acceptance_rate
    used, speedup = statistics.prompt_tokens + statistics.tokens, statistics.estimated_speedup
    ranked = [  # as they are shown, each with its importance
        (7, _ENDINGS.get(finished.limit or finished.reason)),
        (6, counted(statistics.tokens, "token")),
        (5, statistics.tokens_per_second and f"{statistics.tokens_per_second:.1f} tok/s"),
        (2, rate is not None and speedup and f"{speedup:.2f}× plain (est.)"),
        (3, rate is not None and f"{rate:.0%} accepted"),
        (1, rate is not None and f"{statistics.tokens_per_step:.2f} tokens/step"),
        (0, statistics.steps and f"first token {statistics.time_to_first_token:.1f} s"),
        (4, context and f"ctx {used / context:.0%} full"),
    ]
    parts = {importance: str(text) for importance, text in ranked if text}
    while len(parts) > 1 and len(" · ".join(parts.values())) > width:
        del parts[min(parts)]
    return Text(" · ".join(parts.values()), "dim")


def statistics_table(replies: Sequence[Statistics], *, with_total: bool = True) -> Table:
    columns = [replies[-1], Statistics.total(replies)][: 1 + with_total]
    table = simple_table("", *("Last reply", f"All {len(replies)}")[: len(columns)])

    def add(label: str, template: str, values: Sequence[object]) -> None:
        cells = ("–" if value is None else template.format(value) for value in values)
        table.add_row(plain(label), *cells)

    add("Prompt tokens", "{:,}", [each.prompt_tokens for each in columns])
    add("  already cached", "{:,}", [each.cached_tokens for each in columns])
    add("Time to first token", "{:.2f} s", [each.time_to_first_token for each in columns])
    add("Reply tokens", "{:,}", [each.tokens for each in columns])
    add("Tokens/s", "{:.1f}", [each.tokens_per_second for each in columns])
    add("Against plain (est.)", "{:.2f}×", [each.estimated_speedup for each in columns])
    add("Tokens/step", "{:.2f}", [each.tokens_per_step for each in columns])
    add("Accepted", "{:.0%}", [each.acceptance_rate for each in columns])
    for name in columns[-1].by_drafter:
        add(f"  {name}", "{0[0]:,} of {0[1]:,}", [each.by_drafter.get(name) for each in columns])
    return table
