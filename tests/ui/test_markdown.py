import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from rich.style import Style

from localspec.engine.events import Piece
from localspec.ui.markdown.stream import MarkdownStream

CONSOLE = Console(width=30)
SOURCE = """# Title

Some **bold** and `code`, <b>[red]x[/red]</b> wraps here.

1. first item that is long enough to wrap
   - nested

```python
def f():

    return '''a
if b'''
```

| A | B |
|---|---|
| 1 | 2 |
"""


def rows_of(*pieces, tint=None):
    stream, rows = MarkdownStream(CONSOLE), []
    stream.tint = tint
    for piece in pieces:
        stream.add(piece)
        rows += stream.take_finished()
        assert len(stream.unfinished(3)) <= 3
    stream.close()
    return rows + stream.take_finished()


def style_at(rows, text):
    row = next(row for row in rows if text in row.plain)
    return row.get_style_at_offset(CONSOLE, row.plain.index(text))


def test_markdown_is_laid_out():
    rows = rows_of(Piece(SOURCE))
    assert [row.plain.rstrip() for row in rows][:-3] == [
        "Title",
        "",
        "Some bold and code,",
        "<b>[red]x[/red]</b> wraps",
        "here.",
        "",
        "1. first item that is long",
        "   enough to wrap",
        "   • nested",
        "",
        "def f():",
        "",
        "    return '''a",
        "if b'''",
        "",
    ]
    assert [rows[-3].plain.split(), rows[-1].plain.split()] == [["A", "B"], ["1", "2"]]
    assert style_at(rows, "bold").bold and not style_at(rows, "Some").bold
    assert style_at(rows, "def") == style_at(rows, "return") != style_at(rows, "if b")
    assert style_at(rows, "if b") == style_at(rows, "'''a")


@pytest.mark.parametrize("size", [1, 2, 7])
def test_streaming_gives_what_one_piece_does(size):
    pieces = [Piece(SOURCE[start : start + size]) for start in range(0, len(SOURCE), size)]
    assert rows_of(*pieces) == rows_of(Piece(SOURCE))


@given(
    st.lists(
        st.sampled_from([*"ab #*_`|-\n\t[]()>\\東\x1b\x9b\r", "```", "1. ", "\x1b[2J"]), max_size=80
    )
)
def test_any_text_fits_the_width_and_holds_no_control_character(parts):
    for row in rows_of(*map(Piece, parts)):
        assert row.cell_len <= 30
        assert row.plain.isprintable()


def test_reasoning_is_dim_and_set_apart():
    rows = rows_of(Piece("# hm", reasoning=True), Piece("Yes"))
    assert [row.plain for row in rows] == ["# hm", "", "Yes"]
    assert style_at(rows, "hm").dim and not style_at(rows, "Yes").dim


def test_tint_follows_the_text_through_its_markup():
    pieces = Piece("- **one"), Piece("** two", "red"), Piece(" three", "blue"), Piece(" four")
    rows = rows_of(*pieces, tint=lambda drafter: Style(bgcolor=drafter))
    colors = [style_at(rows, word).bgcolor for word in ("one", "two", "three", "four")]
    assert [color and color.name for color in colors] == [None, "red", "blue", None]
