"""Markdown that is drawn as it streams.

A line that is complete is drawn once and never again, so the cost of a frame does not grow with
the reply, and a reply taller than the window scrolls like any other output. As is usual in chat,
a newline in the source is a newline on the screen.
"""

import re
from collections.abc import Callable
from itertools import groupby

from rich.console import Console
from rich.style import Style
from rich.text import Text

from localspec.engine.events import Piece
from localspec.ui.markdown.lines import CodeBlock, render_inline, render_prose
from localspec.ui.terminal.console import printable, simple_table

Tint = Callable[[str], Style] | None

_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})\s*([\w+#.-]*).*")
_TABLE_RULE = re.compile(r"(\s*\|\s*:?-+:?)+\s*\|?\s*")
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_LONGEST_LINE = 2000  # characters; a longer one is broken, or redrawing it would grow slow


class MarkdownStream:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._line = ""
        self._drafters: list[str | None] = []  # of each character in the line
        self._reasoning = False
        self._fence = ""
        self._code: CodeBlock | None = None
        self._table: list[str] = []
        self._done: list[Text] = []
        self._blank = True
        self.tint: Tint = None

    def add(self, piece: Piece) -> None:
        if piece.reasoning != self._reasoning:
            self.close()
            self._emit([Text()])
            self._reasoning = piece.reasoning
        for index, part in enumerate(printable(piece.text).replace("\t", "    ").split("\n")):
            if index or (len(self._line) > _LONGEST_LINE and not part[:1].isalnum()):
                self._end_line()
            self._line += part
            self._drafters += [piece.drafter] * len(part)

    def close(self) -> None:
        if self._line:
            self._end_line()
        self._end_table()

    def take_finished(self) -> list[Text]:
        done, self._done = self._done, []
        return done

    def unfinished(self, height: int) -> list[Text]:
        rows = [Text(row, "dim") for row in self._table[-height:]]
        if self._line and not (self._fence_mark() and not self._reasoning):
            rows += self._rows(complete=False)
        return rows[-height:]

    def _end_line(self) -> None:
        is_markdown = not self._reasoning
        if is_markdown and self._code is None and self._line.lstrip().startswith("|"):
            self._table.append(self._line)
        else:
            self._end_table()
            if is_markdown and (fence := self._fence_mark()):
                self._toggle_code(fence)
            elif self._code:
                self._done += self._rows(complete=True)
                self._blank = False
            else:
                self._emit(self._rows(complete=True))
        self._line, self._drafters = "", []

    def _fence_mark(self) -> re.Match[str] | None:
        fence = _FENCE.fullmatch(self._line)
        if fence and self._code and (fence[2] or not fence[1].startswith(self._fence)):
            return None  # only an equal or longer bare fence closes a block
        return fence

    def _toggle_code(self, fence: re.Match[str]) -> None:
        self._fence = fence[1]
        self._code = None if self._code else CodeBlock(fence[2])
        self._emit([Text()])

    def _rows(self, *, complete: bool) -> list[Text]:
        width = self._console.width
        first = rest = Text()
        if self._reasoning:
            body = Text(self._line, "dim italic")
        elif self._code:
            body = self._code.highlight(self._line, complete=complete)
        else:
            first, rest, body = render_prose(self._line, width)
        self._apply_tint(body)
        if first.cell_len > width // 2:
            first, rest, body = Text(), Text(), first + body
        if first.cell_len + body.cell_len <= width:
            return [Text.assemble(first, body)]
        wrapped = body.wrap(self._console, width - first.cell_len, overflow="fold")
        return [Text.assemble(rest if index else first, row) for index, row in enumerate(wrapped)]

    def _apply_tint(self, body: Text) -> None:
        """What is shown is the source less its markup, so match the two from the end."""
        if self.tint is None:
            return
        source = len(self._line)
        owners: list[str | None] = []
        for character in reversed(body.plain):
            found = self._line.rfind(character, 0, source)
            owners.append(self._drafters[found] if found >= 0 else None)
            source = found if found >= 0 else source
        start = 0
        for drafter, run in groupby(reversed(owners)):
            end = start + len(list(run))
            if drafter is not None:
                body.stylize(self.tint(drafter), start, end)
            start = end

    def _emit(self, rows: list[Text]) -> None:
        """Blank rows never come first or in twos."""
        for row in rows:
            blank = not row.plain.strip()
            if not (blank and self._blank):
                self._done.append(row)
            self._blank = blank

    def _end_table(self) -> None:
        lines, self._table = self._table, []
        if len(lines) < 2 or not _TABLE_RULE.fullmatch(lines[1]):
            for line in lines:
                self._emit(list(render_inline(line).wrap(self._console, self._console.width)))
            return
        header, _, *rows = (_cells(line) for line in lines)
        table = simple_table()
        for column in range(max(map(len, (header, *rows)))):
            table.add_column(header[column] if column < len(header) else "", overflow="fold")
        for row in rows:
            table.add_row(*row)
        self._emit(
            [
                Text.assemble(*((segment.text, segment.style or "") for segment in segments))
                for segments in self._console.render_lines(table, pad=False)
            ]
        )


def _cells(line: str) -> list[Text]:
    inner = line.strip().removeprefix("|").removesuffix("|")
    return [render_inline(cell.strip()) for cell in _CELL_BORDER.split(inner)]
