"""One text's cache in a llama.cpp context."""

from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from localspec.runtime import saved_cache
from localspec.runtime.batch import Batch
from localspec.runtime.checkpoint import Checkpoint
from localspec.runtime.handles import cut
from localspec.runtime.part import Part
from localspec.runtime.state_log import LogCopy

if TYPE_CHECKING:
    from localspec.runtime.context import Context


class SlotCopy(NamedTuple):
    """In RAM. It fits any slot of the context that it came from."""

    tokens: list[int]
    cache: saved_cache.Copy
    kept: Checkpoint
    logs: list[LogCopy]
    reproducible_length: int

    @property
    def size(self) -> int:
        return self.cache.size + self.kept.size + sum(log.rows.nbytes for log in self.logs)


class Slot:
    """Invariant: position i of the cache holds `tokens[i]`, unless it has left a sliding window.

    That is sequence `index`. Each branch has a sequence of its own, which shares the cells of the
    first `_shared[n]` tokens and, from a `decode` until the next call, may hold one more token.
    """

    def __init__(self, context: "Context", index: int) -> None:
        self.context, self.index = context, index
        self._model, layout = context.model, context.layout
        self.max_batch, self.max_outputs = layout.batch, layout.outputs
        self.max_branches, self.free_rows = layout.branches, context.free_rows
        self.vocabulary_size = self._model.vocabulary.size
        self.forgets = self._model.has_state or 0 < self._model.window < layout.capacity
        self.tokens: list[int] = []
        self.reproducible_length = 0
        """The engine raises this, and every cut lowers it to the text that is left."""
        self.logits: NDArray[np.float32] = np.empty((0, self.vocabulary_size), np.float32)
        """Its rows of the last batch that it was in."""
        self._marked, self._kept = Checkpoint(on_device=True), Checkpoint(on_device=False)
        first = layout.slots + index * layout.branches
        self._branch_sequences = range(first, first + layout.branches)
        self._shared = [0] * layout.branches
        self._branches: Sequence[tuple[int, int]] = ()

    @property
    def capacity(self) -> int:
        return self.context.capacity

    @property
    def kept_length(self) -> int:
        return self._kept.length

    def decode(
        self, tokens: Sequence[int], outputs: int, branches: Sequence[tuple[int, int]] = ()
    ) -> NDArray[np.float32]:
        """A batch for this text alone."""
        return self.context.decode({self.index: Part(tokens, outputs, branches)})[0]

    def join(self, batch: Batch, part: Part) -> None:
        """For the context, as it puts a batch together."""
        self._drop_branches()
        self._branches, start = part.branches, len(self.tokens)
        for index, sequence in enumerate(self._branch_sequences[: len(part.branches)]):
            shared, self._shared[index] = self._shared[index], start
            llama_cpp.llama_memory_seq_cp(self.context.memory, self.index, sequence, shared, -1)
        batch.add(part, start, self.index, self._branch_sequences)

    def take_branch(self, index: int) -> None:
        """Make the text end with that branch of the last batch."""
        (position, token), memory = self._branches[index], self.context.memory
        self.tokens[position:] = [token]
        for tap in self.context.taps:
            tap.take_branch(self.index, index, position)
        llama_cpp.llama_memory_seq_rm(memory, self.index, position, -1)
        branch = self._branch_sequences[index]
        llama_cpp.llama_memory_seq_cp(memory, branch, self.index, position, -1)

    def mark(self) -> None:
        """Guesses follow, more than `free_rows` can take back."""
        if self._model.has_state:  # A window has a batch of cells to spare.
            self._marked.save(self.context.handle, self.index, len(self.tokens))

    def keep(self, *, and_restore: bool = False) -> None:
        """A later text may part from this one soon after here."""
        if not self.forgets:
            return
        self._kept.save(self.context.handle, self.index, len(self.tokens))
        if and_restore and self._model.window and self._kept.length:
            is_restored = self._kept.restore(self.context.handle, self.index)
            assert is_restored, "the cells that were just saved have room"

    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens.

        Where recurrent state cannot be cut, or a window has moved on too far, that is those up to
        the last `mark` or `keep`, or else none.
        """
        context = self.context
        for tap in context.taps:  # States stay true even if the cache goes further back.
            tap.logs[self.index].truncate(length)
        length = min(length, len(self.tokens))
        self.leave_branches(length)
        for checkpoint in (self._marked, self._kept):
            checkpoint.forget_beyond(length)
        self._shorten(length)
        # llama.cpp is asked, because an interrupted `decode` may have left more than `tokens`.
        if llama_cpp.llama_memory_seq_pos_max(context.memory, self.index) < length:
            return
        # Another text's batch may have moved a recurrent state, and left its snapshots behind.
        if (not self._model.has_state or self.index in context.latest) and self._cut(length):
            return
        latest = max(self._marked, self._kept, key=lambda checkpoint: checkpoint.length)
        if not (latest.restore(context.handle, self.index) and self._cut(latest.length)):
            self._marked.length = self._kept.length = 0
            self._cut(0)

    def leave_branches(self, length: int = 0) -> None:
        """Let them share the first `length` cells at most."""
        self._drop_branches()
        for index, sequence in enumerate(self._branch_sequences):
            if self._shared[index] > length:
                self._shared[index] = length
                llama_cpp.llama_memory_seq_rm(self.context.memory, sequence, length, -1)

    def copy_size(self) -> int:
        logs = sum(tap.logs[self.index].size for tap in self.context.taps)
        return saved_cache.copy_size(self.context.handle, self.index) + self._kept.size + logs

    def copy(self) -> SlotCopy:
        context = self.context
        self.leave_branches()
        cache = saved_cache.Copy(context.handle, self.index)
        logs = [tap.logs[self.index].copy() for tap in context.taps]
        return SlotCopy(list(self.tokens), cache, copy(self._kept), logs, self.reproducible_length)

    def restore(self, saved: SlotCopy) -> None:
        """It is left empty if llama.cpp will not take the copy."""
        context = self.context
        self.rewind(0)
        context.latest = ()
        if saved.tokens and saved.cache.restore(context.handle, self.index):
            self.tokens[:], self._kept = saved.tokens, copy(saved.kept)
            self.reproducible_length = saved.reproducible_length
            for tap, log in zip(context.taps, saved.logs, strict=True):
                tap.logs[self.index].restore(log)

    def _shorten(self, length: int) -> None:
        del self.tokens[length:]
        self.reproducible_length = min(self.reproducible_length, length)

    def _cut(self, length: int) -> bool:
        self._shorten(length)
        return cut(self.context.memory, self.index, length, self._model)

    def _drop_branches(self) -> None:
        for index, sequence in enumerate(self._branch_sequences[: len(self._branches)]):
            llama_cpp.llama_memory_seq_rm(self.context.memory, sequence, self._shared[index], -1)
        self._branches = ()
