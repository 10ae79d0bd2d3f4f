"""Which tokens a head scores: a pure function of the vocabulary and one conversation's tokens.

All conversations share a base of frequent tokens. Each also has a page, which holds the tokens of
its script, the tokens that it has used, and in the remaining places the next most frequent ones.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]

_FEWEST_TOKENS = 256  # A smaller script needs no page: its tokens join as they occur.
# Unicode has one script for Japanese and both kinds of Chinese. Their charsets tell them apart.
_JAPANESE = "shift_jis"
_HAN_CHARSETS = ("gb2312", "big5", _JAPANESE)
# Missing this share of the tokens is estimated to cost a large target what the subset saves.
_TOLERATED_MISSES = 0.08
# Another page must be ahead by so many tokens. The margin doubles with each change, since a change
# copies rows. A few odd names in a row must not bring in the whole layer.
_FIRST_MARGIN, _WIDEST_MARGIN, _WHOLE_LAYER_MARGIN = 2, 32, 16


class Page(NamedTuple):
    ids: Ids
    spare: Ids
    """A conversation's own tokens take the places in this order."""


class Pages:
    """A vocabulary's base, and a page for each of its scripts. The first page favours none."""

    def __init__(
        self, pieces: Iterable[bytes], controls: Iterable[int], base: int, page: int
    ) -> None:
        scripts, order = _classify(pieces, controls)
        others = [token for name, ids in scripts.items() if name != "LATIN" for token in ids]
        is_common = ~np.isin(order, others)
        common = np.concatenate([order[is_common], order[~is_common]])
        self.base: Ids = np.sort(common[:base])
        self.in_base = np.zeros(len(order), bool)
        self.in_base[self.base] = True
        usual, rest = common[base : base + page], order[~self.in_base[order]]
        self.pages = [_page(usual, usual[:0])]
        for ids in scripts.values():
            if len(ids) >= _FEWEST_TOKENS:
                self.pages.append(_page(usual, rest[np.isin(rest, ids)][:page]))
        self.holders = np.zeros((len(order), len(self.pages) + 1), np.int8)
        """For each token, 1 marks the pages that hold it. The last column is the whole layer."""
        self.holders[:, -1] = 1
        for column, each in enumerate(self.pages):
            self.holders[each.ids, column] = 1


class Follower:
    """Follows one text, and chooses the page that would lately have missed the fewest tokens."""

    def __init__(self, pages: Pages) -> None:
        self._pages, self._whole = pages, len(pages.pages)
        self._costs = np.array([*[0] * self._whole, _TOLERATED_MISSES])
        self._is_new: bool
        self._forget()

    @property
    def page(self) -> Ids | None:
        """This is None while the whole layer is the better choice."""
        return None if self._choice == self._whole else self._ids

    def start(self, tokens: Sequence[int]) -> None:
        """Call this if the text may not go on from the last one."""
        if list(tokens[: len(self._text)]) != self._text:
            self._forget()

    def follow(self, tokens: Sequence[int]) -> bool:
        """Read what has been added to the text. Return False if `page` is sure to be as it was."""
        in_base, choice = self._pages.in_base, self._choice
        new, fresh = tokens[len(self._text) :], list[int]()
        for position, token in enumerate(new, len(self._text)):
            if 0 <= token < len(in_base) and not in_base[token] and token not in self._seen:
                self._seen[token] = len(self._seen)
                fresh.append(token)
                self._weigh(token, position)
        has_changed, self._is_new = self._is_new or bool(fresh), False
        self._text += new
        if self._choice != self._whole:
            if self._choice != choice:
                self._open(self._pages.pages[self._choice])
            for token in self._seen if self._choice != choice else fresh:
                self._admit(token)
        return has_changed

    def _forget(self) -> None:
        self._text: list[int] = []
        self._seen: dict[int, int] = {}
        """These tokens are outside the base. They are numbered as they first occurred."""
        self._choice, self._margin, self._last_position = 0, _FIRST_MARGIN, 0
        self._is_new = True
        self._leads = np.zeros(len(self._costs))
        self._open(self._pages.pages[0])

    def _weigh(self, token: int, position: int) -> None:
        """Only a token's first occurrence can miss. A lead never falls below 0, as in CUSUM."""
        gains = self._pages.holders[token] - self._costs * (position - self._last_position)
        self._leads = np.maximum(0, self._leads + gains - gains[self._choice])
        self._last_position, margins = position, np.full(len(gains), self._margin)
        margins[0 if self._choice == self._whole else -1 :] = max(self._margin, _WHOLE_LAYER_MARGIN)
        if self._leads[best := int((self._leads - margins).argmax())] >= margins[best]:
            self._choice, self._margin = best, min(2 * self._margin, _WIDEST_MARGIN)
            self._leads[:] = 0

    def _open(self, page: Page) -> None:
        self._ids, self._spare, self._evicted = page.ids.copy(), iter(page.spare), set[int]()

    def _admit(self, token: int) -> None:
        if self._pages.holders[token, self._choice] and token not in self._evicted:
            return
        number = self._seen[token]
        for place in self._spare:
            # Later tokens have no say, or the page would depend on how the text was handed over.
            if self._seen.get(old := int(self._ids[place]), number) >= number:
                self._evicted.add(old)
                self._ids[place] = token
                return


def _page(usual: Ids, own: Ids) -> Page:
    """The usual tokens that stay keep their places, so that a change of page copies few rows."""
    ids, missing = usual.copy(), own[~np.isin(own, usual)]
    spare = np.flatnonzero(~np.isin(usual, own))[::-1].astype(np.int32)
    taken, spare = spare[: len(missing)], spare[len(missing) :]
    ids[taken[::-1]] = missing
    return Page(ids, np.concatenate([spare, taken]))


def _classify(pieces: Iterable[bytes], controls: Iterable[int]) -> tuple[dict[str, list[int]], Ids]:
    """Return each script's tokens, and all tokens from the most frequent to the least.

    Tokenizers number their pieces in that order, at least within a script. SentencePiece puts
    single characters last, in an order of their own, so those are spread over the whole range.
    Controls and white space may have been added anywhere, as Gemma's tabs were, and come first.
    """
    scripts = {name: list[int]() for name in _HAN_CHARSETS}  # The earlier page wins a tie.
    singles, foremost = [], list(controls)
    for token, piece in enumerate(pieces):
        text = piece.decode(errors="replace")
        for script in () if text.isascii() else _scripts_of(text):
            scripts.setdefault(script, []).append(token)
        if piece.isspace():
            foremost.append(token)
        elif len(text) == 1:
            singles.append(token)
    ranks = np.arange(token + 1, dtype=float)
    ranks[singles] = np.minimum(singles, np.linspace(0, len(ranks), len(singles), endpoint=False))
    ranks[foremost] = -1
    return scripts, ranks.argsort(kind="stable").astype(np.int32)


def _scripts_of(text: str) -> frozenset[str]:
    """A token belongs to the scripts that have all of its letters, or else to its first one's."""
    first, *others = list(filter(None, map(_scripts_with, text))) or [frozenset[str]()]
    return first.intersection(*others) or first


@cache
def _scripts_with(character: str) -> frozenset[str]:
    """ASCII, digits and signs belong to no script. A letter's name begins with its script."""
    if character.isascii() or unicodedata.category(character)[0] not in "LM":
        return frozenset()
    name = unicodedata.name(character, "").replace("-", " ").partition(" ")[0]
    if name in ("HIRAGANA", "KATAKANA"):
        return frozenset([_JAPANESE])
    charsets = _HAN_CHARSETS if name in ("CJK", "IDEOGRAPHIC") else ()
    return frozenset([each for each in charsets if character.encode(each, "ignore")] or [name])
