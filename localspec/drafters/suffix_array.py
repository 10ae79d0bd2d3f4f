"""An index that finds where a text ended in the same way as another one does now."""

from array import array
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from localspec.engine.spec_decode.drafter import GAP

SPAN = 16
"""Places are sorted by so many tokens. A longer match is rounded down to a power of two."""
LONGEST_MATCH = 256

Match = tuple[int, int, Sequence[int]]
"""This is a match's length, how many tokens ago it ended, and the tokens that followed it."""

_TOKEN_BITS = 32
_KEY_BITS = SPAN * _TOKEN_BITS
_pack = int.from_bytes
_LENGTH_RATIO = 4  # A match that is so many times shorter than the longest tells nothing more.
_MOVABLE_PLACES = 2**17  # Among more, inserting one at a time would move too much memory.
_SORT_SHARE = 0.05  # Sorting everything again takes as long as inserting this share of it.


class SuffixArray:
    """The places of a text are sorted by the tokens before them, read backwards, then by age.

    The places that match an ending furthest back therefore lie side by side, and their number is a
    count of how often it occurred. A token takes 8 bytes.
    """

    def __init__(self) -> None:
        self._text = array("I", [GAP] * SPAN)  # Every place has a whole span before it.
        self._places = array("I")

    def __len__(self) -> int:
        return len(self._places)

    @property
    def tokens(self) -> Sequence[int]:
        return self._text[SPAN:]

    def ending(self, draft: Sequence[int]) -> "array[int]":
        """Return the end of its text and then the draft, as `matches` takes it."""
        ending = self._text[-LONGEST_MATCH:]
        ending.extend(draft)
        return ending

    def extend(self, tokens: Iterable[int]) -> None:
        start, key_at = len(self._text), self._keys()
        self._text.extend(tokens)
        if len(self._text) - start > _SORT_SHARE * start + SPAN:
            self._places = _sorted_places(self._text)
            return
        if len(self._places) < _MOVABLE_PLACES:
            for place in range(start, len(self._text)):
                insort(self._places, place, key=key_at)
            return
        merged, done = array("I"), 0
        for key, place in sorted((key_at(at), at) for at in range(start, len(self._text))):
            rank = bisect_right(self._places, key, done, key=key_at)
            merged += self._places[done:rank]
            merged.append(place)
            done = rank
        merged += self._places[done:]
        self._places = merged

    def keep(self, start: int, end: int) -> None:
        """Drop the tokens outside this range."""
        places = np.frombuffer(self._places, np.uint32)
        kept = places[(places >= SPAN + start) & (places < SPAN + end)] - np.uint32(start)
        self._places, self._text = array("I", kept.tobytes()), self._text[start : SPAN + end]

    def matches(self, ending: "array[int]", count: int, ahead: int) -> list[Match]:
        """Return up to `count` of the longest matches. Of a span or more, the latest come first."""
        text, places, found, key_at = self._text, self._places, list[Match](), self._keys()
        key, size, end = _pack(ending[-SPAN:], "little"), len(places), len(text)
        right = bisect_right(places, key, key=key_at)
        left = right - 1
        # The fewer bits two keys differ in, from the lowest up, the longer their match.
        left_bits = (key ^ key_at(places[left])).bit_length() if right else _KEY_BITS
        right_bits = (key ^ key_at(places[right])).bit_length() if right < size else _KEY_BITS
        shortest = 1 + (_KEY_BITS - min(left_bits, right_bits)) // _TOKEN_BITS // _LENGTH_RATIO
        for _ in range(count):
            is_left = left_bits <= right_bits
            length = (_KEY_BITS - (left_bits if is_left else right_bits)) // _TOKEN_BITS
            if length < shortest:
                break
            if is_left:
                at, left = places[left], left - 1
                left_bits = (key ^ key_at(places[left])).bit_length() if left >= 0 else _KEY_BITS
            else:
                at, right = places[right], right + 1
                right_bits = (
                    (key ^ key_at(places[right])).bit_length() if right < size else _KEY_BITS
                )
            if length == SPAN:
                longest = min(LONGEST_MATCH, at, len(ending))
                while 2 * length <= longest and text[at - 2 * length : at] == ending[-2 * length :]:
                    length *= 2
            found.append((length, end - at, text[at : at + ahead]))
        return found

    def _keys(self) -> Callable[[int], int]:
        """A key packs the span before a place, with the last token in the highest bits."""
        text = self._text
        return lambda place: _pack(text[place - SPAN : place], "little")


def _sorted_places(text: "array[int]") -> "array[int]":
    """Each round ranks the endings of twice as many tokens, from the ranks of their two halves."""
    ranks, width = np.frombuffer(text, np.uint32), 1
    while True:
        pairs = ranks[width:].astype(np.uint64) << np.uint64(_TOKEN_BITS) | ranks[:-width]
        if (width := 2 * width) == SPAN:
            return array("I", (pairs[:-1].argsort(kind="stable") + SPAN).astype("u4").tobytes())
        ranks = np.unique(pairs, return_inverse=True)[1].astype(np.uint32)
