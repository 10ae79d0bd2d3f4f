"""Highlighting a block of code one line at a time."""

import functools

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, String, is_token_subtype
from pygments.util import ClassNotFound
from rich.syntax import Syntax
from rich.text import Text

_THEME = Syntax.get_theme("ansi_dark")  # the terminal's own colours, on its own background
_LITERALS = (String, Comment.Multiline)
_MIN_CONTEXT, _MAX_CONTEXT = 4, 60  # lines


@functools.lru_cache(maxsize=32)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


class CodeBlock:
    """Lexes each line after a few earlier ones, so a long block costs no more a line."""

    def __init__(self, language: str) -> None:
        self._lexer = _lexer(language.lower())
        self._context: list[str] = []

    def highlight(self, line: str, *, complete: bool) -> Text:
        text = Text(line)
        if self._lexer is None:
            return text
        before = "".join(f"{earlier}\n" for earlier in self._context)
        inside_literal = False
        for offset, kind, value in self._lexer.get_tokens_unprocessed(f"{before}{line}\n"):
            start = offset - len(before)
            if start + len(value) > 0:
                text.stylize(_THEME.get_style_for_token(kind), max(start, 0), start + len(value))
                inside_literal = any(is_token_subtype(kind, each) for each in _LITERALS)
        if complete:
            self._context.append(line)
            # Lexing can start afresh after any line that does not end inside a literal.
            if len(self._context) >= (_MAX_CONTEXT if inside_literal else _MIN_CONTEXT):
                self._context.clear()
        return text
