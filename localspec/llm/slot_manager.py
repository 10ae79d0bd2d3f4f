"""Giving each prompt a slot that already holds as much of it as any cache does.

Before a slot is overwritten, its KV cache and its drafters' are copied to the prompt cache in RAM.
So an agent's long conversation survives the short requests that come between its turns. A
prompt takes nothing from one with another cache salt, whose text its speed would give away.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from localspec.engine.decoder import TEMPLATE_SUFFIX_TOKENS
from localspec.engine.loop import Engine
from localspec.llm.caches.file import ModelCopy
from localspec.llm.pair import Pair

_MAX_ENTRIES = 8
# Copying a token's cache costs a small part of its prefill, but a copy is of the whole text.
_FEWEST_WORTH_A_COPY, _SHARE_WORTH_A_COPY = 16, 0.05


@dataclass(eq=False)
class _PromptCacheEntry:
    copies: list[ModelCopy]
    """The target's is first."""
    prompt_length: int
    salt: str

    @cached_property
    def size(self) -> int:
        return sum(copy.size for copy in self.copies)

    @property
    def length(self) -> int:
        return len(self.copies[0].slot.tokens)


class SlotManager:
    def __init__(self, pair: Pair, ram: int) -> None:
        """The prompt cache may take up to `ram` bytes."""
        self._pair, self._ram = pair, ram
        self._idle = list(range(len(pair.slots)))  # the longest unused first
        self._prompt_lengths = [0] * len(pair.slots)
        self._salts = [""] * len(pair.slots)
        self._entries: list[_PromptCacheEntry] = []  # the oldest first
        self.on_leave: Callable[[int, bool], None] = lambda slot, goes_on: None
        """This is told of a slot before it gets a prompt, and whether that continues its text."""

    @property
    def free(self) -> int:
        return len(self._idle)

    @property
    def prompt_cache_bytes(self) -> int:
        return sum(entry.size for entry in self._entries)

    def most_cached(self, prompt: Sequence[int], salt: str) -> int:
        return max(*self._in_slots(prompt, salt), self._best_entry(prompt, salt)[0])

    def acquire(self, prompt: Sequence[int], salt: str = "", *, reuse: bool = True) -> Engine:
        """Reserve a free slot, and give it the longest cached prefix that is worth copying."""
        lengths, cached = self._prompt_lengths, self._in_slots(prompt, salt)
        continued = [i for i in self._idle if _continues(lengths[i], cached[i])]
        index = max(continued, key=cached.__getitem__, default=self._idle[0])
        try:
            source = self._better_source(prompt, salt, cached, cached[index]) if reuse else None
            self.on_leave(index, index in continued)
            if index not in continued:
                self._save(index)
            if not reuse or self._salts[index] != salt:
                self._clear(index)
            self._fill(index, source)
        except Exception:  # The slot stays free, and must not keep half of a copy.
            self._clear(index)
            raise
        self._idle.remove(index)
        lengths[index], self._salts[index] = len(prompt), salt
        return self._pair.engines[index]

    def release(self, engine: Engine) -> None:
        self._idle.append(engine.target.index)

    def limit(self, ram: int) -> None:
        self._ram = ram
        while len(self._entries) > _MAX_ENTRIES or self.prompt_cache_bytes > ram:
            del self._entries[self._least_needed()]

    def forget_drafts(self) -> None:
        """The drafters have changed, so only the target's part of each cached prompt is of use."""
        target = self._pair.caches(0)[0]
        self._entries = [
            replace(it, copies=[target.without_heads(it.copies[0])]) for it in self._entries
        ]

    def _clear(self, index: int) -> None:
        for cache in self._pair.caches(index):
            cache.rewind(0)

    def _in_slots(self, prompt: Sequence[int], salt: str) -> list[int]:
        usable, slots = self._pair.caches(0)[0].usable, self._pair.slots
        return [usable(prompt, it) if self._salts[it.index] == salt else 0 for it in slots]

    def _best_entry(self, prompt: Sequence[int], salt: str) -> tuple[int, _PromptCacheEntry | None]:
        usable = self._pair.caches(0)[0].usable
        ranked = [
            (usable(prompt, it.copies[0].slot), it) for it in self._entries if it.salt == salt
        ]
        return max(ranked, key=lambda pair: pair[0], default=(0, None))

    def _better_source(
        self, prompt: Sequence[int], salt: str, cached: list[int], have: int
    ) -> _PromptCacheEntry | int | None:
        """Find a cached prompt, or another slot, if that spares enough prefill."""
        usable, best = self._best_entry(prompt, salt)
        if best and usable > max(cached) and is_worth_a_copy(usable - have, best.length):
            self._entries.remove(best)
            if not _continues(best.prompt_length, usable):
                self._entries.append(best)
            return best
        other = self._pair.slots[cached.index(max(cached))]
        return other.index if is_worth_a_copy(max(cached) - have, len(other.tokens)) else None

    def _fill(self, index: int, source: _PromptCacheEntry | int | None) -> None:
        for place, cache in enumerate(self._pair.caches(index)):
            if isinstance(source, int):
                cache.follow(self._pair.caches(source)[place])
            elif source and place < len(source.copies):
                cache.restore(source.copies[place])

    def _save(self, index: int) -> None:
        slot = self._pair.slots[index]
        if slot.tokens and slot.copy_size() <= self._ram:
            copies = [cache.copy() for cache in self._pair.caches(index)]
            entry = _PromptCacheEntry(copies, self._prompt_lengths[index], self._salts[index])
            self._entries.append(entry)
            self.limit(self._ram)

    def _least_needed(self) -> int:
        """Pick the oldest entry, but do not let short side requests evict a long one."""
        lengths = [entry.length for entry in self._entries]
        return min(range(len(lengths)), key=lambda at: lengths[at] / (len(lengths) - at))


def is_worth_a_copy(spared: int, copied: int) -> bool:
    return spared >= max(_FEWEST_WORTH_A_COPY, _SHARE_WORTH_A_COPY * copied)


def _continues(earlier_prompt: int, shared: int) -> bool:
    """Say whether a prompt that shares so much with an earlier one leaves nothing worth saving."""
    return not is_worth_a_copy(earlier_prompt - TEMPLATE_SUFFIX_TOKENS - shared, earlier_prompt)
