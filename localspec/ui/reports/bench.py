"""`localspec bench`: a bar chart, the tables, and the verdict last."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from localspec.bench import tables
from localspec.bench.report import Report
from localspec.drafters.request import NONE
from localspec.measure.results import Result
from localspec.ui.terminal.console import plain, simple_table, speedup_color

_LONGEST_BAR, _SHORTEST_BAR = 40, 8
_FIGURES_WIDTH = 42


def show_report(console: Console, report: Report) -> None:
    title, *facts = tables.heading(report)
    console.print(plain(title, "bold"))
    for fact in facts:
        console.print(plain(fact, "dim"))
    console.line()
    console.print(_chart(report, console.width))
    for grid in tables.summary(report):
        console.line()
        console.print(plain(grid.title, "bold"))
        console.print(_table(grid))
    console.line()
    console.print(plain(f"Speed-up: {tables.legend(report)['Speed-up']}", "dim"))
    console.line()
    console.print(plain(report.verdict, "bold"), soft_wrap=not console.is_terminal)


def _chart(report: Report, width: int) -> Table:
    """Each category's bars are speed-ups, so plain decoding has the same length in all."""
    labels = (*report.categories, *(f"  {each.method}" for each in report.overall))
    names = min(width // 3, max(plain(label).cell_len for label in labels))
    longest = max(_SHORTEST_BAR, min(_LONGEST_BAR, width - names - _FIGURES_WIDTH))
    scale = longest / max(each.speedup or 1 for each in report.results)

    chart = Table(box=None, pad_edge=False, header_style="dim")
    chart.add_column("", overflow="fold", width=names)
    chart.add_column("", no_wrap=True)
    chart.add_column("Speed-up", no_wrap=True)
    chart.add_column("Tok/s", justify="right", no_wrap=True)
    chart.add_column("Accepted", justify="right")
    for label, results in tables.chart_groups(report):
        chart.add_row(plain(label, "bold"))
        for result in results:
            figures = tables.rate_text(result), tables.percent(result.acceptance_rate)
            name = plain(f"  {result.method}")
            chart.add_row(name, _bar(result, scale), tables.speedup_text(result), *figures)
    return chart


def _bar(result: Result, scale: float) -> Text:
    speedup = result.speedup or 0
    color = speedup_color(speedup)
    halves = round(2 * scale * speedup)
    return Text("━" * (halves // 2) + "╸" * (halves % 2), "dim" if result.method == NONE else color)


def _table(grid: tables.Grid) -> Table:
    columns = (
        Column(heading, overflow="fold", justify="left" if index < grid.labels else "right")
        for index, heading in enumerate(grid.headings)
    )
    table = simple_table(*columns, pad_edge=False)
    for row in grid.rows:
        table.add_row(*map(plain, row))
    return table
