"""One line of Markdown prose as styled text."""

import re

from markdown_it import MarkdownIt
from rich.text import Text

# HTML and entities stay as the model wrote them: in a chat they are usually the subject.
_PARSER = MarkdownIt("zero").enable(["backticks", "emphasis", "strikethrough", "link", "escape"])
_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "a": "underline"}
_MAY_HAVE_MARKUP = re.compile(r"[`*_~\[\\]")

_HEADING = re.compile(r" {0,3}#{1,6} +(.*)")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_ITEM = re.compile(r"( *)([-*+]|\d{1,9}[.)]) +(.*)")
_QUOTE = re.compile(r" {0,3}> ?(.*)")


def render_inline(source: str) -> Text:
    if not _MAY_HAVE_MARKUP.search(source):
        return Text(source)
    text, styles, address = Text(), list[str](), ""
    for token in _PARSER.parseInline(source)[0].children or ():
        if token.nesting > 0:
            styles.append(_STYLES[token.tag])
            address = str(token.attrs.get("href", address))
        elif token.nesting < 0:
            styles.pop()
            if token.tag == "a":  # Shown, not hidden behind the words.
                text.append(f" ({address})", "dim")
        else:
            code = ["cyan"] if token.type == "code_inline" else []
            text.append(token.content, " ".join([*styles, *code]) or None)
    return text


def render_prose(source: str, width: int) -> tuple[Text, Text, Text]:
    """(what leads the first row, what leads each further row, the text to wrap after them)"""
    if heading := _HEADING.fullmatch(source):
        text = render_inline(heading[1])
        text.stylize("bold underline")
        return Text(), Text(), text
    if _RULE.fullmatch(source):
        return Text(), Text(), Text("─" * width, "dim")
    if item := _ITEM.fullmatch(source):
        lead = f"{item[1]}{item[2] if item[2][0].isdigit() else '•'} "
        return Text(lead, "bold"), Text(" " * len(lead)), render_inline(item[3])
    if quote := _QUOTE.fullmatch(source):
        return Text("▌ ", "dim"), Text("▌ ", "dim"), render_inline(quote[1])
    body = source.lstrip(" ")
    indent = Text(" " * (len(source) - len(body)))
    return indent, indent, render_inline(body)
