"""Which row of a table is its header, and which column holds its prompts.

The header is the row that names a column of prompts, below any title. Without one, the prompts are
the only column of text, whose first row is a header if it stands above numbers, and a prompt if it
is a sentence. A table that this leaves open to two readings is refused.
"""

import re
from pathlib import Path

from localspec.prompts import columns as known
from localspec.prompts.columns import ChosenColumns, NoColumnError, normal
from localspec.prompts.rows import Row, ends_a_sentence, is_number
from localspec.reporting import listed

_MOST_TITLE_ROWS, _ROWS_JUDGED, _MOST_WORDS_IN_A_NAME = 20, 1000, 4
_WORD = re.compile(r"[^\s\u0e00-\u0e7f\u2e80-\u9fff]+|\S\S?")  # Some scripts have no spaces.


def named_header(rows: list[Row], columns: ChosenColumns) -> int | None:
    """A title may say "Prompts" too, so a wider row with more known names comes first."""
    ranks = {}
    for at, row in enumerate(rows[:_MOST_TITLE_ROWS] if columns.has_header is not False else ()):
        names = list(map(normal, row.filled))
        if not columns.by_name.isdisjoint(names):
            return at
        is_title = len(row.cells) == 1 and names[0].endswith("s")
        is_title &= any(len(it.filled) > 1 for it in rows[at : at + 2])
        is_data = at and any(map(is_number, names))
        if not (is_title or is_data) and (found := _named_columns(rows[at:])):
            count = sum(name in known.KNOWN_NAMES for name in names)
            is_singular = not normal(row.cells[found[0]]).endswith("s")
            ranks[at] = is_below_a_title(rows, at), len(names), count, is_singular
    return max(ranks, key=ranks.__getitem__, default=None)


def is_below_a_title(rows: list[Row], at: int) -> bool:
    """In a table of one column, a title has a prompt's shape, unless an empty row follows it."""
    if (width := len(rows[at].filled)) > 1 or not at:
        return all(len(row.filled) < width for row in rows[:at])
    is_apart = rows[at].line > rows[at - 1].line + 1
    return (is_apart or at == 1) and not any(ends_a_sentence(row.filled[0]) for row in rows[:at])


def find_prompts(rows: list[Row], path: Path, columns: ChosenColumns) -> tuple[int | None, int]:
    """Return the index of the header, if there is one, and that of the prompts' column."""
    named = named_header(rows, columns)
    widest = next((at for at, row in enumerate(rows) if len(row.filled) > 1), 0)
    start = 0 if columns.has_header is False else widest if named is None else named
    first, *body = rows[start:]
    below = _columns(body, max(len(row.cells) for row in rows))
    column = columns.among([first.cell(at) for at in range(len(below))], by_number=True)
    if column is not None and normal(first.cell(column)) in columns.by_name:
        return start, column
    if column is None:
        found = _text_columns(rows[start:]) if named is None else _named_columns(rows[start:])
        column = found[0] if len(found) == 1 else None
    if column is None or not (named is None or columns.has_header or is_below_a_title(rows, start)):
        raise NoColumnError(
            f"{path}: it is not clear which column holds the prompts, or from which row. "
            f"Line {first.line} has {listed(first.cells)}.",
            "If that is the header, give --column NAME. If there is none, give --no-header, with "
            "--column 2 for the second column.",
        )
    if named is not None or columns.has_header is not None:
        return None if columns.has_header is False else start, column
    tops = [first.cell(at) for at, it in enumerate(below) if first.cell(at) and _are_numbers(it)]
    has_digits = any(map(str.isdigit, "".join(tops)))
    if tops and not (has_digits or _is_sentence(first.cell(column))):
        return start, column
    is_data = any(map(is_number, tops)) and not start
    if is_data or (not tops and _is_sentence(rows[0].cell(column))):
        return None, column
    raise NoColumnError(
        f"{path}, line {rows[0].line}: {listed(rows[0].filled)} may be a header or a prompt.",
        "Give --header or --no-header.",
    )


def _named_columns(rows: list[Row]) -> list[int]:
    """List the columns that the first row names as prompts, unless the rows below belie that."""
    names = list(map(normal, rows[0].cells))
    if {*known.PROMPT_NAMES, *known.VAGUE_NAMES}.isdisjoint(names):
        return []
    below = _columns(body := rows[1:_ROWS_JUDGED], len(names))
    texts = [at for at, cells in enumerate(below) if not _are_numbers(cells)]
    found = [at for at in texts if names[at] in known.PROMPT_NAMES]
    found = found or [at for at in texts if names[at] in known.VAGUE_NAMES]
    if not found or any(map(_is_sentence, below[found[0]])):
        return found
    # In a row of data, "question" is a category, and the text is in a column with an unknown name.
    own = sum(map(_words, below[found[0]]))
    for at in (at for at in texts if at not in found and names[at] not in known.OTHER_NAMES):
        has_more = _words(names[at]) + sum(map(_words, below[at])) > 1 + own
        if has_more and (_words(names[at]) > 1 or own < 2 * len(body)):
            return []
    return found


def _columns(rows: list[Row], width: int) -> list[list[str]]:
    return [[row.cell(at) for row in rows] for at in range(width)]


def _text_columns(rows: list[Row]) -> list[int]:
    """Single words beside numbers are data of another kind."""
    columns = _columns(rows, max(len(row.cells) for row in rows))
    filled = [(at, cells) for at, cells in enumerate(columns) if any(cells)]
    texts = [(at, it) for at, it in filled if not _are_numbers(it[1:] if any(it[1:]) else it)]
    is_data = len(filled) > 1 and all(_words(cell) < 2 for _, it in texts for cell in it)
    return [] if is_data else [at for at, _ in texts]


def _are_numbers(cells: list[str]) -> bool:
    return any(cells) and all(map(is_number, cells))


def _is_sentence(cell: str) -> bool:
    return ends_a_sentence(cell) or _words(cell) > _MOST_WORDS_IN_A_NAME


def _words(cell: str) -> int:
    return len(_WORD.findall(cell[:200]))
