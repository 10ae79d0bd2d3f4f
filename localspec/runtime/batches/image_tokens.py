"""Images within a text.

Each row of an image stands in the text as a token beyond any vocabulary, which is drawn from the
image's hash. So two prompts share a prefix just as far as they share their images.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

FIRST_IMAGE_TOKEN = 2**30  # All are below 2**31, and so fit wherever a token does.


def is_text(token: int) -> bool:
    return token < FIRST_IMAGE_TOKEN


def image_tokens(identity: str, count: int) -> list[int]:
    noise = np.frombuffer(hashlib.shake_128(identity.encode()).digest(4 * count), "<u4")
    tokens: list[int] = (FIRST_IMAGE_TOKEN + noise % FIRST_IMAGE_TOKEN).tolist()
    return tokens


class ImageChunk(NamedTuple):
    """This is an image, or one tile of it. A cache holds all of its rows or none."""

    tokens: Sequence[int]
    positions: int
    """With M-RoPE, the rows of an image take fewer positions than there are of them."""
    evaluate: Callable[[Any, int, int], None]
    """Calling this encodes the image, and decodes it in a context's sequence from a position."""


class ImageSpans:
    """The spans say where a cache's images lie, and so what position each of its tokens has."""

    def __init__(self, spans: Iterable[tuple[int, int, int]] = ()) -> None:
        self.spans = list(spans)
        """A span has its first token's index, the index after its last, and the position there."""

    def add(self, start: int, chunk: ImageChunk) -> None:
        end = start + len(chunk.tokens)
        self.spans.append((start, end, self.position(start) + chunk.positions))

    def position(self, index: int) -> int:
        """The index may not lie inside an image."""
        for _, end, position in reversed(self.spans):
            if end <= index:
                return position + index - end
        return index

    def whole(self, length: int) -> int:
        """Shorten a length that ends inside an image."""
        return next((start for start, end, _ in self.spans if start < length < end), length)

    def reach_beyond(self, length: int) -> bool:
        return bool(self.spans) and self.spans[-1][1] > length

    def cut(self, length: int) -> None:
        while self.reach_beyond(length):
            self.spans.pop()
