"""What a served model takes from the disk and leaves there.

A system message with its tools is copied between two batches, just as a prefill reaches its end.
So the copy holds nothing that follows it, even in a recurrent state. Other threads do the rest.
"""

import time
from collections import abc
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from localspec.engine.decoder import TEMPLATE_SUFFIX_TOKENS, shared_prefix
from localspec.engine.sequence import Sequence
from localspec.llm.caches.disk import DiskCache
from localspec.llm.caches.file import ModelCopy
from localspec.llm.caches.model_cache import CONVERSATION, SYSTEM, CacheFile, ModelCache, best_file
from localspec.llm.pair import Pair
from localspec.pipeline.processor import PreparedRequest
from localspec.store.caches import UNKNOWN_SENDER

_FEWEST_TOKENS = 32  # Fewer are not worth a look at the disk.
_QUIET_SECONDS = 10.0  # An agent's turns come quicker, and each would rewrite its whole cache.
_SHARE_REPLACED = 0.9  # A conversation's file goes once another holds so much of it.

Fetched = dict[str, tuple[CacheFile, ModelCopy]]  # by subject


@dataclass
class _Wanted:
    """A cache is to be copied when it holds `tokens`, of which the disk has `stored`."""

    seq: Sequence
    salt: str
    cache: ModelCache
    tokens: list[int]
    stored: int


class PromptKeeper:
    def __init__(self, pair: Pair, disk: DiskCache) -> None:
        self._pair, self._disk = pair, disk
        self._wanted: list[_Wanted] = []
        self._unsaved: dict[int, str] = {}  # the salts of idle slots with new conversations
        self._last_work = 0.0

    def fetch(self, prepared: PreparedRequest, have: int) -> Future[Fetched] | None:
        """Begin to read what spares a prompt more than the `have` tokens that are in RAM."""
        end = len(prepared.prompt) if self._disk.keeps_conversations else _system_end(prepared)
        if not prepared.reuse_cache or end - have < _FEWEST_TOKENS:
            return None
        target, *drafts = self._pair.caches(0)
        if not (file := best_file(self._files(target, prepared), have)):
            return None

        def read() -> Fetched:
            if not (copy := file.read(have)):
                return {}
            fetched = {target.subject: (file, copy)}
            for draft in drafts:
                if (own := best_file(self._files(draft, prepared), 0)) and (copy := own.read(0)):
                    fetched[draft.subject] = own, copy
            return fetched

        return self._disk.reader.submit(read)

    def restore(self, slot: int, prompt: abc.Sequence[int], fetched: Fetched) -> None:
        for cache in self._pair.caches(slot):
            if (found := fetched.get(cache.subject)) and found[0].usable > cache.usable(
                cache.own_text(prompt)
            ):
                cache.restore_file(*found)

    def begin(self, seq: Sequence, prepared: PreparedRequest) -> None:
        end, salt = _system_end(prepared), prepared.request.cache_salt
        if end < _FEWEST_TOKENS or not _may_store(prepared):
            return
        for cache in self._pair.caches(seq.target.index):
            tokens = cache.own_text(prepared.prompt[:end])
            if cache.usable([*tokens, 0]) >= len(tokens) and not cache.slot.needs_checkpoints:
                continue
            files = self._files(cache, prepared)
            stored = max((file.usable for file in files), default=0)
            self._wanted.append(_Wanted(seq, salt, cache, tokens, stored))
            # A date may end a system message, and a recurrent state needs a checkpoint before it.
            parting = max((shared_prefix(it.header.tokens, tokens) for it in files), default=0)
            if cache.slot is seq.target and parting - stored >= _FEWEST_TOKENS:
                seq.marks.append(parting - TEMPLATE_SUFFIX_TOKENS)

    def after_step(self, *, is_busy: bool) -> None:
        self._disk.note_work(self, is_busy=is_busy)
        self._wanted = [wanted for wanted in self._wanted if not self._settle(wanted)]
        if is_busy:
            self._last_work = time.monotonic()
        elif time.monotonic() - self._last_work > _QUIET_SECONDS and not self._disk.is_writing:
            for slot in list(self._unsaved)[:1]:
                self.save_conversation(slot)

    def end(self, seq: Sequence, prepared: PreparedRequest) -> None:
        self._wanted = [wanted for wanted in self._wanted if wanted.seq is not seq]
        if self._disk.keeps_conversations and _may_store(prepared):
            self._unsaved[seq.target.index] = prepared.request.cache_salt

    def leave(self, slot: int, goes_on: bool) -> None:
        """Call this before a slot gets another prompt."""
        if goes_on:
            self._unsaved.pop(slot, None)
        self.save_conversation(slot)

    def close(self) -> None:
        for slot in list(self._unsaved):
            self.save_conversation(slot)
        self._disk.note_work(self, is_busy=False)

    def save_conversation(self, slot: int) -> None:
        if (salt := self._unsaved.pop(slot, None)) is None:
            return
        for cache in self._pair.caches(slot):
            files = cache.files_in(self._disk.folder, salt, [*cache.slot.tokens, 0])
            replaced = [it for it in files if _is_outgrown(it, cache.slot.tokens)]
            stored = max((file.usable for file in files), default=0)
            self._save(cache, salt, stored, CONVERSATION, replaced)

    def _settle(self, wanted: _Wanted) -> bool:
        """Copy the cache if its next batch would read on from the text. Say if it is too late."""
        seq, cache, end = wanted.seq, wanted.cache, len(wanted.tokens)
        held = cache.slot.tokens
        if cache.slot is seq.target:
            if end not in seq.marks and cache.is_worth_a_file(end - wanted.stored):
                seq.marks.append(end)
            if end not in seq.next_rows:
                return not seq.is_prefilling
        elif not end - cache.slot.max_batch < len(held) <= end:
            return False
        if held != wanted.tokens[: len(held)]:  # A draft model still has an earlier text.
            return False
        for head in cache.heads:
            head.rewind(len(held))
        self._save(cache, wanted.salt, wanted.stored, SYSTEM)
        return True

    def _save(
        self,
        cache: ModelCache,
        salt: str,
        stored: int,
        suffix: str,
        replaced: abc.Sequence[CacheFile] = (),
    ) -> None:
        if cache.is_worth_saving(stored):
            path = cache.path_in(self._disk.folder, salt, suffix)
            with suppress(MemoryError, OSError):
                self._disk.write(path, cache.copy(), [file.path for file in replaced])

    def _files(self, cache: ModelCache, prepared: PreparedRequest) -> list[CacheFile]:
        request, prompt = prepared.request, cache.own_text(prepared.prompt)
        is_target = cache.slot.context is self._pair.context
        reproducibly = is_target and self._pair.engine.must_repeat(request)
        return cache.files_in(
            self._disk.folder, request.cache_salt, prompt, reproducibly=reproducibly
        )


def _is_outgrown(file: CacheFile, text: abc.Sequence[int]) -> bool:
    is_within = shared_prefix(old := file.header.tokens, text) >= _SHARE_REPLACED * len(old)
    return is_within and file.path.suffix == CONVERSATION


def _may_store(prepared: PreparedRequest) -> bool:
    is_known = not prepared.request.cache_salt.startswith(UNKNOWN_SENDER)
    return is_known and prepared.reuse_cache and prepared.may_store


def _system_end(prepared: PreparedRequest) -> int:
    """A model that needs checkpoints has a batch end here anyway."""
    return prepared.system_tokens - TEMPLATE_SUFFIX_TOKENS
