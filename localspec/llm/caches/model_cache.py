"""One slot's cache of one model: copying it, and finding the file that serves a prompt best."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from localspec.drafters.head_drafter import HeadCopy
from localspec.drafters.spec import DraftCache
from localspec.engine.decoder import shared_prefix
from localspec.llm.caches.file import (
    CacheHeader,
    DamagedCacheError,
    ModelCopy,
    read_copy,
    read_header,
)
from localspec.reporting import Advance
from localspec.runtime.batches.state_log import LogCopy
from localspec.runtime.context import Slot, SlotCopy
from localspec.runtime.library import kernels
from localspec.runtime.library.installation import VERSION
from localspec.store.files import name_for

SYSTEM, CONVERSATION = ".system", ".conversation"  # what a file holds
SHORTEST_PREFILL = 1.0  # seconds. A shorter one is not worth a file.
_ASSUMED_BYTES_A_SECOND = 500e6  # for the decision to write. Reading is timed.
_MARGIN = 2  # A file must be so many times as fast as a prefill.
_SHARE_OF_FREE_RAM = 0.8  # for a copy that is soon let go


class CacheFile(NamedTuple):
    path: Path
    header: CacheHeader
    usable: int
    """It holds so many tokens from which the prompt can go on."""

    def seconds_spared(self, have: int) -> float:
        return (self.usable - have) * self.header.seconds_a_token

    def read(self, have: int, advance: Advance = lambda _: None) -> ModelCopy | None:
        """Return None if the file is gone or damaged, or if a prefill would be nearly as fast."""
        with suppress(OSError):
            try:
                copy = read_copy(self.path, self.seconds_spared(have) / _MARGIN, advance)
            except DamagedCacheError:
                self.path.unlink()
                raise
            os.utime(self.path)  # The longest unused file is the first to go.
            return copy
        return None


class ModelCache:
    def __init__(
        self,
        slot: Slot,
        files: str,
        machine: str,
        heads: Sequence[DraftCache] = (),
        own_text: Callable[[Sequence[int]], list[int]] = list,
    ) -> None:
        """`files` has the stamps of all that fills it. A draft's `own_text` is not the target's."""
        self.slot, self.heads, self.own_text = slot, heads, own_text
        layout, is_invariant = slot.context.layout, slot.context.model.is_invariant
        streams = 1 if layout.shared_cache else layout.sequences
        own_kernels = kernels.in_use().fingerprint + kernels.in_use().name if is_invariant else ""
        self.subject = f"{files}, llama {VERSION}, {layout.kv_type}, {streams}, {own_kernels}"
        """A file serves only a cache of the same subject."""
        self.rounding = f"{machine}, batches of {layout.batch}"
        """A placement follows the free memory, so only a reply that must repeat needs the same."""

    @property
    def can_be_copied(self) -> bool:
        return self.slot.copy_size() < _SHARE_OF_FREE_RAM * psutil.virtual_memory().available

    def copy(self) -> ModelCopy:
        heads, seconds = [it.copy() for it in self.heads], self.slot.prefill_time.seconds_a_token
        return ModelCopy(self.slot.copy(), heads, seconds, self.rounding)

    def without_heads(self, copy: ModelCopy) -> ModelCopy:
        """Suit a copy that was made beside other heads. This cache's own get none of its text."""
        widths = (tap.logs[0].width for tap in self.slot.context.taps)
        logs = [LogCopy(0, np.empty((0, width), np.float32)) for width in widths]
        heads = [HeadCopy(None, [], []) for _ in self.heads]
        return copy._replace(slot=copy.slot._replace(logs=logs), heads=heads)

    def restore(self, copy: ModelCopy) -> None:
        is_same = copy.rounding == self.rounding
        self.slot.restore(copy.slot if is_same else copy.slot._replace(reproducible_length=0))
        for head, saved in zip(self.heads, copy.heads, strict=True):
            head.restore(saved)

    def follow(self, other: "ModelCache") -> None:
        if self.slot.shares_cells or other.can_be_copied:
            self.slot.follow(other.slot)
            for head, theirs in zip(self.heads, other.heads, strict=True):
                head.restore(theirs.copy())

    def rewind(self, length: int) -> None:
        for cache in (self.slot, *self.heads):
            cache.rewind(length)

    def usable(self, prompt: Sequence[int], held: Slot | SlotCopy | None = None) -> int:
        """Count the tokens that the slot, or another of this model's caches, spares a prompt."""
        held = held or self.slot
        return self._resumable(held.tokens, [it.length for it in held.checkpoints], prompt)

    def is_worth_a_file(self, tokens: int, size: int = 0) -> bool:
        seconds = tokens * self.slot.prefill_time.seconds_a_token
        return seconds >= max(SHORTEST_PREFILL, _MARGIN * size / _ASSUMED_BYTES_A_SECOND)

    def is_worth_saving(self, stored: int) -> bool:
        """A file already holds its first `stored` tokens."""
        spared = len(self.slot.tokens) - stored
        return self.is_worth_a_file(spared, self.slot.copy_size()) and self.can_be_copied

    def path_in(self, folder: Path, salt: str, suffix: str) -> Path:
        return folder / f"{self._name(salt)}-{name_for(str(self.slot.tokens))}{suffix}"

    def files_in(
        self, folder: Path, salt: str, prompt: Sequence[int], *, reproducibly: bool = False
    ) -> list[CacheFile]:
        """List those that begin as the prompt does. The one that spares the most time is first."""
        files = []
        for path in folder.glob(f"{self._name(salt)}-*"):
            with suppress(OSError):
                header = read_header(path)
                usable = self._resumable(header.tokens, header.checkpoints, prompt)
                exact = header.reproducible_length * (header.rounding == self.rounding)
                if shared_prefix(header.tokens, prompt) and len(header.tokens) < self.slot.capacity:
                    files.append(
                        CacheFile(path, header, 0 if reproducibly and exact < usable else usable)
                    )
        return sorted(files, key=_net_seconds, reverse=True)

    def restore_file(self, file: CacheFile, copy: ModelCopy) -> None:
        self.restore(copy)
        if not self.slot.tokens:  # llama.cpp has refused it.
            with suppress(OSError):
                file.path.unlink()
        self.slot.prefill_time.earlier = copy.seconds_a_token
        self.slot.checkpoint_prompt()  # A state or a window could not otherwise come back to here.

    def _resumable(self, tokens: list[int], checkpoints: list[int], prompt: Sequence[int]) -> int:
        shared = shared_prefix(tokens, prompt[:-1])
        if not self.slot.needs_checkpoints or shared == len(tokens):
            return shared
        return max((at for at in checkpoints if at <= shared), default=0)

    def _name(self, salt: str) -> str:
        return name_for(ascii((self.subject, salt)))


def best_file(files: Sequence[CacheFile], have: int) -> CacheFile | None:
    return next((it for it in files if it.seconds_spared(have) >= SHORTEST_PREFILL), None)


def _net_seconds(file: CacheFile) -> float:
    return file.seconds_spared(0) - sum(file.header.sizes) / _ASSUMED_BYTES_A_SECOND
