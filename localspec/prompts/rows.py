"""The rows of CSV and TSV, as spreadsheets save them and as people type them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from localspec.errors import LocalspecError
from localspec.store.text import MAX_TEXT_BYTES

QUOTING = 'Put a cell in "quotes" if it holds the separator, and double the quotes inside it.'
_NUMBER = re.compile(r"[+-]?[\d\s.,:/%$€£'#-]*(?:(?<=\d)[eE][+-]?\d+)?")
_SENTENCE_END = re.compile(r"[.?!…。\uff01\uff1f\u061f][\"'”»)]*\Z")


class Row(NamedTuple):
    line: int
    cells: list[str]
    source: str

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    def cell(self, at: int) -> str:
        return self.cells[at].strip() if at < len(self.cells) else ""


def is_number(cell: str) -> bool:
    """A date, a time and a price count too."""
    return bool(_NUMBER.fullmatch(cell))


def ends_a_sentence(cell: str) -> bool:
    return bool(_SENTENCE_END.search(cell[-8:]))


def read_rows(text: str, separator: str, path: Path) -> list[Row]:
    # People leave spaces around a quoted cell.
    start, end = rf"(?:^|(?<={re.escape(separator)}))", rf"(?={re.escape(separator)}|$)"
    tidy = re.sub(rf'(?m){start} *+("(?:[^"]|"")*+") *+{end}', r"\1", text)
    try:
        return list(split_rows(tidy, separator, strict=True))
    except csv.Error as line:
        # Many programs write tabs and never quote. Then every line below a title has as many cells.
        rows = list(split_rows(text, separator, quoting=csv.QUOTE_NONE))
        widths = set(dropwhile(lambda width: width == 1, (len(row.cells) for row in rows)))
        if separator != "\t" or len(widths) > 1:
            cause = f"{path}, line {line}: a quoted cell does not end where it should."
            raise LocalspecError(cause, QUOTING) from None
        return rows


def split_rows(text: str, separator: str, **dialect: Any) -> Iterator[Row]:
    """Yield the rows that hold text. An error's message is the line on which its row begins."""
    csv.field_size_limit(MAX_TEXT_BYTES)
    lines, start = io.StringIO(text).readlines(), 0
    reader = csv.reader(lines, delimiter=separator, **dialect)
    try:
        for cells in reader:
            if (row := Row(start + 1, cells, "".join(lines[start : reader.line_num]))).filled:
                yield row
            start = reader.line_num
    except csv.Error:
        raise csv.Error(start + 1) from None
