"""A line from the editor, in which what was pasted can be told from what was typed.

A pasted character that could open a file or a block is held as a stand-in, which is no character
of any text. The editor shows the original, and the history keeps the stand-in.
"""

import re
import shlex

from localspec.errors import LocalspecError

_ORIGINALS, _STAND_INS = '@/"', "\ufdd0\ufdd1\ufdd2"
_HIDING, _REVEALING = str.maketrans(_ORIGINALS, _STAND_INS), str.maketrans(_STAND_INS, _ORIGINALS)
_ACTIVE = re.compile(r'@|\A\s*/|"{3,}')
_BLOCK = re.compile(r'\s*(/(?:set\s+)?system\s+)?"""(.*?)("""\s*)?', re.DOTALL | re.IGNORECASE)


def as_pasted(text: str) -> str:
    return _ACTIVE.sub(lambda found: found[0].translate(_HIDING), text)


def revealed(line: str) -> str:
    return line.translate(_REVEALING)


def is_open_block(line: str) -> bool:
    """Three quotation marks begin several lines, and three more end them."""
    return bool((block := _BLOCK.fullmatch(line)) and not block[3])


def without_quotes(line: str) -> str:
    block = _BLOCK.fullmatch(line)
    return (block[1] or "") + block[2].strip("\n") if block and block[3] else line


def message_text(line: str) -> str:
    return revealed(without_quotes(line))


def unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def split(text: str) -> list[str]:
    try:
        return [unquote(word) for word in shlex.split(text, posix=False)]
    except ValueError as error:
        raise LocalspecError("A quotation mark is not closed.", "Close it.") from error
