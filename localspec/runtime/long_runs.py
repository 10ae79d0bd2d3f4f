"""Stack for the tokenizers that split text with std::regex, which recurses for each character.

On a usual stack, a word or a gap of 26,000 characters would end the process.
"""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from localspec.errors import LocalspecError

LONGEST_RUN = 500_000  # characters, at 320 bytes of stack each with GCC's library
_STACK_BYTES = 240 * 2**20  # Windows allows under 256 MiB. Only the pages that are used take RAM.
_HARMLESS_RUN = 2000
_KINDS = (r"[\S\x1c-\x1f]", r"[^\S\x1c-\x1f]")  # Only Python takes those four for spaces.
_starting = threading.Lock()  # The size of new stacks is a setting of the whole process.

T = TypeVar("T")


def with_stack_for(text: str, tokenize: Callable[[], T]) -> T:
    if not _has_run(text, _HARMLESS_RUN):
        return tokenize()
    if _has_run(text, LONGEST_RUN + 1):
        raise LocalspecError(
            f"The text has a word or a gap of over {LONGEST_RUN:,} characters.",
            "Shorten it, or break it into lines.",
        )
    with ThreadPoolExecutor(1) as pool:
        with _starting:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(tokenize)
            finally:
                threading.stack_size(usual)
        return result.result()


def _has_run(text: str, length: int) -> bool:
    patterns = (f"(?<!{kind}){kind}{{{length}}}" for kind in _KINDS)
    return len(text) >= length and any(re.search(pattern, text) for pattern in patterns)
