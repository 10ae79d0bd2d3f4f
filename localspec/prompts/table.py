"""A table of prompts. Each row with text is a prompt, the header, or skipped with a reason."""

from itertools import islice
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.messages.case import Content, NoPromptError
from localspec.prompts import columns as known
from localspec.prompts.columns import ChosenColumns, NoColumnError, case_of, normal, placed
from localspec.prompts.header import find_prompts, is_below_a_title, named_header
from localspec.prompts.rows import QUOTING, Row, ends_a_sentence, is_number, read_rows, split_rows
from localspec.reporting import listed
from localspec.store.home import shown

_SEPARATORS = ("\t", ";", "|", ",")
_NO_SEPARATOR = "\x1f"  # A table of one column has none, and its commas need no quotes.
_SAMPLE, _SAMPLE_ROWS = 2**20, 120
_TOTALS = ("total", "totals", "grand total", "sum", "average")


def read_table(text: str, path: Path, columns: ChosenColumns, *, is_table: bool) -> Content | None:
    """Unless its name says that it `is_table`, return None for text that is not clearly one."""
    if (separator := _separator(text, path, columns, is_table=is_table)) is None:
        return None
    content = Content("TSV" if separator == "\t" else "CSV")
    if not (rows := read_rows(text, separator, path)):
        return content
    header, column = find_prompts(rows, path, columns)
    if header is None:
        if len(rows[0].filled) > 1 and not (is_table or separator == "\t" or columns.names):
            fix = f"Give --column {column + 1} for a table, or --no-header to take each line whole."
            raise NoColumnError(f"{path} may be a table, or a prompt on each line.", fix)
        content.format += f", column {column + 1}, without a header"
        names, body = [""] * max(len(row.cells) for row in rows), rows
    else:
        content.format += f", column {listed([rows[header].cell(column)])}"
        names, body = list(map(normal, rows[header].cells)), rows[header + 1 :]
        if header:
            content.format += f", from line {rows[header].line}"
            content.skipped["a title"] = header
    content.is_guess = not columns.names and named_header(rows, columns) is None
    taken = [at for at, name in enumerate(names[:-1]) if at == column or name in known.READ_TOO]
    cut = [row.line for row in body if _is_cut(row, rows[header or 0], taken, separator)]
    if cut and not columns.names:
        cause = f'{path}, line {cut[0]}: a "{separator}" may belong to the prompt, or end it.'
        raise LocalspecError(cause, f"{QUOTING} If none does, give --column {column + 1}.")
    if cut:
        content.format += f', cut at a "{separator}" in {len(cut):,} of its rows'
    file = shown(path)
    for row in body:
        if any(map(str.strip, row.cells[len(names) :])):
            cause = f"this row has more than the table's {len(names)} cells"
            raise LocalspecError(f"{path}, line {row.line}: {cause}.", QUOTING)
        with content.counting_skips():
            _check_is_data(row, names, is_last=row is body[-1])
            fields = [(name, row.cell(at)) for at, name in enumerate(names) if at != column]
            case = case_of(row.cell(column), fields)
            content.cases.append(placed(case, f"{file}, line {row.line}", fields))
    return content


def _separator(text: str, path: Path, columns: ChosenColumns, *, is_table: bool) -> str | None:
    """A program writes no space after a separator, and prose does."""
    ranks, lines = {}, list(islice(split_rows(text[:_SAMPLE], _NO_SEPARATOR), _SAMPLE_ROWS))
    for separator in _SEPARATORS:
        rows = list(islice(split_rows(text[:_SAMPLE], separator), _SAMPLE_ROWS))
        rows = rows[(named := named_header(rows, columns)) :]
        split = [row for row in rows if len(row.cells) > 1]
        tight = [row for row in split if row.cells[1][:1] != " "]
        is_even = len({len(row.cells) for row in split}) == 1 and len(split) > 1
        if is_named := named is not None and rows[0] in split:
            is_found = rows[0] in tight or (is_even and split == rows) or (is_table and not named)
        else:
            is_found = len(tight) > len(rows) / 2 or (is_table and bool(split) and split == rows)
            is_found &= is_table or (is_even and all(row.cell(0) for row in split))
        if is_found and (
            is_named or not any(normal(it.cell(0)) in columns.by_name for it in lines)
        ):
            ranks[separator] = is_named, len(split), is_even
    if ranks or is_table or columns.has_header:
        return max(ranks, key=ranks.__getitem__, default=_NO_SEPARATOR)
    if (named := named_header(lines, columns)) is None or not is_below_a_title(lines, named):
        return None
    # Prose may well have a line that says "Input" or "Question", and a text file has no title.
    names = known.PROMPT_NAMES if not named else () if path.suffix else ("prompt",)
    return _NO_SEPARATOR if normal(lines[named].cell(0)) in (*names, *columns.names) else None


def _is_cut(row: Row, first: Row, taken: list[int], separator: str) -> bool:
    """Say whether a cell that is read ends in mid-sentence, as the first row's does not."""
    cells = (row.cells[at] for at in taken if row.cell(at) and row.cell(at + 1))
    is_spaced = f"{separator} " in first.source
    return not is_spaced and any(
        f"{cell}{separator} " in row.source and not ends_a_sentence(cell.strip()) for cell in cells
    )


def _check_is_data(row: Row, names: list[str], *, is_last: bool) -> None:
    first, *others = row.filled
    if normal(first) in names and list(map(normal, row.cells)) == names:
        raise NoPromptError("a repeated header")
    if not "".join(row.filled).strip("-:=`"):
        raise NoPromptError("a rule")
    if is_last and others and normal(first) in _TOTALS and all(map(is_number, others)):
        raise NoPromptError("a row of totals")
