"""A plan's memory as a stacked bar, readable without colour."""

from rich.text import Text

from localspec.plan.memory.footprint import Footprint

# (label, character, colour)
_PARTS = (("weights", "█", "blue"), ("cache", "▓", "green"), ("draft", "▒", "cyan"),
          ("other", "░", "yellow"))  # fmt: skip
_FREE = "·"


def memory_bar(footprint: Footprint, budget: int, width: int) -> Text:
    """The whole bar is the budget, or the plan if that is larger."""
    sizes, total = footprint.within_budget, footprint.total
    cell = max(budget, total) / width
    cells = [max(1, round(size / cell)) if size else 0 for size in sizes]
    filled = max(round(total / cell), sum(map(bool, sizes)))
    cells[cells.index(max(cells))] += filled - sum(cells)  # The largest part absorbs the rounding.
    parts = [(mark * count, color) for (_, mark, color), count in zip(_PARTS, cells, strict=True)]
    return Text.assemble(*parts, (_FREE * (width - filled), "dim"))


def legend() -> Text:
    keys = (Text.assemble((mark, color), (f" {label}", "dim")) for label, mark, color in _PARTS)
    return Text("  ").join([*keys, Text(f"{_FREE} free", "dim")])
