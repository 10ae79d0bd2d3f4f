"""Giving each prompt a slot that already holds as much of it as any cache does.

Before a slot is overwritten, its KV cache and its drafters' are copied to the prompt cache in RAM.
So an agent's long conversation survives the short requests that come between its turns. A
prompt takes nothing from one with another cache salt, whose text its speed would give away.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from localspec.engine.decoder import TEMPLATE_SUFFIX_TOKENS, shared_prefix
from localspec.engine.loop import Engine
from localspec.llm.pair import Pair
from localspec.runtime.context import Slot, SlotCopy

_MAX_ENTRIES = 8
# Copying a token's cache costs a small part of its prefill, but a copy is of the whole text.
_FEWEST_WORTH_A_COPY, _SHARE_WORTH_A_COPY = 16, 0.05


@dataclass(eq=False)
class _PromptCacheEntry:
    target: SlotCopy
    drafts: list[Any]
    prompt_length: int
    salt: str

    @property
    def size(self) -> int:
        return self.target.size + sum(int(draft.size) for draft in self.drafts)


class SlotManager:
    def __init__(self, pair: Pair, ram: int) -> None:
        """The prompt cache may take up to `ram` bytes."""
        self._pair, self._ram = pair, ram
        self._idle = list(range(len(pair.slots)))  # the longest unused first
        self._prompt_lengths = [0] * len(pair.slots)
        self._salts = [""] * len(pair.slots)
        self._entries: list[_PromptCacheEntry] = []  # the oldest first

    @property
    def free(self) -> int:
        return len(self._idle)

    @property
    def prompt_cache_bytes(self) -> int:
        return sum(entry.size for entry in self._entries)

    def acquire(self, prompt: Sequence[int], salt: str = "", *, reuse: bool = True) -> Engine:
        """Reserve a free slot, and give it the longest cached prefix that is worth copying."""
        slots, lengths = self._pair.slots, self._prompt_lengths
        cached = [
            self._usable(slot, prompt) if self._salts[slot.index] == salt else 0 for slot in slots
        ]
        continued = [i for i in self._idle if _continues(lengths[i], cached[i])]
        index = max(continued, key=cached.__getitem__, default=self._idle[0])
        try:
            source = self._better_source(prompt, salt, cached, cached[index]) if reuse else None
            if index not in continued:
                self._save(index)
            if source:
                slots[index].restore(source.target)
                for cache, saved in zip(self._pair.draft_caches(index), source.drafts, strict=True):
                    cache.restore(saved)
        except Exception:  # The slot stays free, and must not keep half of a copy.
            self._clear(index)
            raise
        if not reuse or (self._salts[index] != salt and not source):
            self._clear(index)
        self._idle.remove(index)
        lengths[index], self._salts[index] = len(prompt), salt
        return self._pair.engines[index]

    def release(self, engine: Engine) -> None:
        self._idle.append(engine.target.index)

    def limit(self, ram: int) -> None:
        self._ram = ram
        while len(self._entries) > _MAX_ENTRIES or self.prompt_cache_bytes > ram:
            del self._entries[self._least_needed()]

    def _clear(self, index: int) -> None:
        for cache in (self._pair.slots[index], *self._pair.draft_caches(index)):
            cache.rewind(0)

    def _better_source(
        self, prompt: Sequence[int], salt: str, cached: list[int], have: int
    ) -> _PromptCacheEntry | None:
        """Find a cached prompt, or copy another slot, if that spares enough prefill."""
        slots = self._pair.slots
        ranked = [(self._usable(e.target, prompt), e) for e in self._entries if e.salt == salt]
        usable, best = max(ranked, key=lambda pair: pair[0], default=(0, None))
        if best and usable >= max(cached) and _is_worth(usable - have, len(best.target.tokens)):
            self._entries.remove(best)
            if not _continues(best.prompt_length, usable):
                self._entries.append(best)
            return best
        other = cached.index(max(cached))
        if _is_worth(cached[other] - have, len(slots[other].tokens)):
            return self._copy(other)
        return None

    def _save(self, index: int) -> None:
        if entry := self._copy(index):
            self._entries.append(entry)
            self.limit(self._ram)

    def _least_needed(self) -> int:
        """Pick the oldest entry, but do not let short side requests evict a long one."""
        lengths = [len(entry.target.tokens) for entry in self._entries]
        return min(range(len(lengths)), key=lambda at: lengths[at] / (len(lengths) - at))

    def _copy(self, index: int) -> _PromptCacheEntry | None:
        slot = self._pair.slots[index]
        if not slot.tokens or slot.copy_size() > self._ram:
            return None
        drafts = [cache.copy() for cache in self._pair.draft_caches(index)]
        return _PromptCacheEntry(
            slot.copy(), drafts, self._prompt_lengths[index], self._salts[index]
        )

    def _usable(self, cache: Slot | SlotCopy, prompt: Sequence[int]) -> int:
        shared = shared_prefix(cache.tokens, prompt[:-1])
        if not self._pair.slots[0].needs_checkpoints or shared == len(cache.tokens):
            return shared
        return cache.checkpoints.within(shared).length


def _is_worth(spared: int, copied: int) -> bool:
    return spared >= max(_FEWEST_WORTH_A_COPY, _SHARE_WORTH_A_COPY * copied)


def _continues(earlier_prompt: int, shared: int) -> bool:
    """Say whether a prompt that shares so much with an earlier one leaves nothing worth saving."""
    return not _is_worth(earlier_prompt - TEMPLATE_SUFFIX_TOKENS - shared, earlier_prompt)
