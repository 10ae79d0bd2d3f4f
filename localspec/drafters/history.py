"""The earlier replies that lookup searches. Only --learn keeps any of them on disk."""

from collections.abc import Iterable, Sequence

from localspec.drafters.suffix_array import SuffixArray
from localspec.engine.spec_decode.drafter import GAP, LEAD_IN

MAX_TOKENS = 2**20
_MAX_SALTS = 256
_KEPT_SHARE = 0.75  # Dropping old tokens copies the whole index, so many go at once.


class ReplyHistory:
    """Each cache salt has an index of its own, so that speed tells nothing of another's text."""

    def __init__(self, max_tokens: int = MAX_TOKENS) -> None:
        self._max_tokens = max_tokens
        self._indexes: dict[str, SuffixArray] = {}  # the longest unused first

    def __len__(self) -> int:
        return sum(map(len, self._indexes.values()))

    def index(self, salt: str) -> SuffixArray | None:
        return self._indexes.get(salt)

    def add(self, prompt: Sequence[int], reply: Sequence[int], salt: str = "") -> None:
        """The prompt's end is kept too, so that a later reply can match from its first token."""
        self._extend(salt, _entry(prompt, reply))

    def replace_with(self, replies: Iterable[tuple[Sequence[int], Sequence[int], str]]) -> None:
        """This takes the arguments of `add`. Sorting each index once is far quicker."""
        texts: dict[str, list[int]] = {}
        for prompt, reply, salt in replies:
            texts.setdefault(salt, []).extend(_entry(prompt, reply))
        self.clear()
        for salt, text in texts.items():
            self._extend(salt, text[-self._max_tokens :])

    def _extend(self, salt: str, tokens: Sequence[int]) -> None:
        self._indexes[salt] = self._indexes.pop(salt, SuffixArray())
        self._indexes[salt].extend(tokens)
        if len(self._indexes) > _MAX_SALTS:
            del self._indexes[next(iter(self._indexes))]
        if len(self) > self._max_tokens:
            self._drop_oldest(len(self) - int(_KEPT_SHARE * self._max_tokens))

    def clear(self) -> None:
        self._indexes.clear()

    def _drop_oldest(self, count: int) -> None:
        for salt, index in list(self._indexes.items()):
            if count < len(index):
                index.keep(count, len(index))
                return
            count -= len(self._indexes.pop(salt))


def _entry(prompt: Sequence[int], reply: Sequence[int]) -> list[int]:
    return [*prompt[-LEAD_IN:], *reply, GAP]
