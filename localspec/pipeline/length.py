"""Text that cannot fit, known by its size alone. Tokenizing megabytes takes minutes."""

from collections.abc import Iterable

from localspec.errors import PromptTooLongError

# No real text comes near either limit: prose has about 4 bytes and 0.75 words for each token.
_MOST_BYTES_A_TOKEN, _MOST_WORDS_A_TOKEN = 32, 2
_USUAL_BYTES_A_TOKEN = 4
_QUICK_BYTES = 2**16  # So little is counted exactly in no time.


def most_bytes(context: int) -> int:
    return max(_QUICK_BYTES, _MOST_BYTES_A_TOKEN * context)


def check_size(texts: Iterable[str], context: int) -> None:
    data, most_words = "\n".join(texts).encode(errors="replace"), _MOST_WORDS_A_TOKEN * context
    if len(data) > _QUICK_BYTES and (
        len(data) > most_bytes(context) or len(data.split(None, most_words)) > most_words
    ):
        estimate = max(len(data) // _USUAL_BYTES_A_TOKEN, most_words)
        raise PromptTooLongError(estimate, context, is_estimate=True)


def start_of(text: str, context: int) -> str:
    """Return a start that holds at least so many tokens, or else all of the text."""
    text = text[: most_bytes(context)]
    words = text.split(None, most_words := _MOST_WORDS_A_TOKEN * context)
    return text[: len(text) - len(words[-1])] if len(words) > most_words else text


def end_of(text: str, context: int) -> str:
    return start_of(text[::-1], context)[::-1]
