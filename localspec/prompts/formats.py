"""Which format a text is in. Its content decides wherever its name does not."""

import re
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.messages.case import NO_CATEGORY, Case, Content, tidy
from localspec.messages.transcript import is_transcript, transcript_messages
from localspec.prompts.columns import ChosenColumns, NoColumnError, placed
from localspec.prompts.entries import read_entries
from localspec.prompts.table import read_table
from localspec.store.home import shown

JSON_SUFFIXES, TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".tab")
_MARKDOWN = "Markdown"
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{"]|\[\s*\[\s*\{)')
# JSON under a comment or a fence is malformed, which is better said than read as lines.
_WRAPPED = re.compile(r"\s*+((//|#|```).*\n\s*+){1,20}[\[{]")
_INVISIBLE = re.compile("[\ufeff\x1a]")  # Joined files have marks and end-of-file bytes inside.
_LIKE_PROMPTS = re.compile(
    r'"(prompt|instruction)"\s*:\s*"|"(turns|messages|conversations)"\s*:\s*\[\s*\{|"mapping"\s*:',
    re.IGNORECASE,
)
_RULE = re.compile(r"^---[ \t]*$", re.MULTILINE)
_NAMED_FOR_PROMPTS = re.compile("prompts?|questions?", re.IGNORECASE)
_REQUEST = re.compile(r"(?s).*[?\uff1f]|[A-Z][^A-Z].{0,400}|[^\x00-\x7f].{0,400}")
_PROJECT_TEXT = re.compile("readme|licen[cs]e|copying|notice|requirements|change", re.IGNORECASE)


def read_named(text: str, path: Path, columns: ChosenColumns, *, for_training: bool) -> Content:
    """The user named this file, so it holds prompts unless it is source code or an article."""
    suffix, language = path.suffix.lower(), _language(path)
    if is_transcript(text):
        content = Content("a saved chat")
        with content.counting_skips():
            content.cases.append(placed(Case.of(transcript_messages(tidy(text))), shown(path)))
        return content
    if language not in (None, _MARKDOWN):
        return Content(str(language), document=text)
    is_json = _JSON_START.match(text) or (_WRAPPED.match(text) and _LIKE_PROMPTS.search(text))
    if suffix in JSON_SUFFIXES or (is_json and suffix not in TABLE_SUFFIXES):
        return read_entries(text, path, columns)
    visible = _INVISIBLE.sub("", text)
    is_table = suffix in TABLE_SUFFIXES
    are_lines = columns.has_header is False and not (is_table or columns.names)
    table = None if are_lines else read_table(visible, path, columns, is_table=is_table)
    content = table or _read_lines(visible, shown(path))
    if for_training and language and not _is_named_for_prompts(path):
        return content if _is_believable(content, text) else Content(language, document=text)
    return content


def read_found(text: str, path: Path, columns: ChosenColumns, *, for_training: bool) -> Content:
    """A file in a folder must show that it holds prompts. Any other text is a document."""
    suffix = path.suffix.lower()
    document = Content(_language(path) or "text", document=text)
    if suffix not in (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt") and not is_transcript(text):
        return document
    is_meant = _is_named_for_prompts(path) or not (for_training or _PROJECT_TEXT.match(path.name))
    try:
        content = read_named(text, path, columns, for_training=for_training)
    except LocalspecError as error:
        is_broken = not isinstance(error, NoColumnError) and _LIKE_PROMPTS.search(text)
        if suffix in TABLE_SUFFIXES or _is_named_for_prompts(path) or is_broken:
            raise
        return document  # such as a project's settings, which may have comments
    if content.document is not None or is_meant or _is_believable(content, text):
        return content
    if suffix in TABLE_SUFFIXES:
        raise NoColumnError(f"{path} has no column of prompts.", "Pick one with --column NAME.")
    return document


def _read_lines(text: str, file: str) -> Content:
    has_rules, cases, line = _RULE.search(text), [], 1
    for part in _RULE.split(text) if has_rules else text.split("\n"):
        if prompt := tidy(part):
            first = line + part.removesuffix(part.lstrip()).count("\n")
            cases.append(placed(Case(NO_CATEGORY, (prompt,)), f"{file}, line {first}"))
        line += part.count("\n") if has_rules else 1
    return Content("text between rules" if has_rules else "lines of text", cases, is_guess=True)


def _is_named_for_prompts(path: Path) -> bool:
    named = _NAMED_FOR_PROMPTS
    return bool(named.search(path.stem) or named.fullmatch(path.parent.name))


def _is_believable(content: Content, text: str) -> bool:
    """Four in five of a list of prompts ask or begin a sentence. Paragraphs count if they ask."""
    texts = [case.turns[0] for case in content.cases]
    are_paragraphs = content.format.startswith("lines") and "\n\n" in text.strip()
    requests = [it for it in texts if _REQUEST.fullmatch(it) and (" " in it or not it.isascii())]
    count = sum(it[-1] in "?\uff1f" or not are_paragraphs for it in requests)
    return not content.is_guess or (len(texts) > 1 and count >= 0.8 * len(texts))


def _language(path: Path) -> str | None:
    from pygments.lexers import find_lexer_class_for_filename  # slow to import

    suffix = path.suffix.lower()
    if suffix in (*JSON_SUFFIXES, *TABLE_SUFFIXES):
        return None
    lexer = find_lexer_class_for_filename(path.stem + suffix)
    return None if lexer is None or lexer.name == "Text only" else str(lexer.name)
