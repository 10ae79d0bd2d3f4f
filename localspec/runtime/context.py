"""One text's cache in llama.cpp."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from localspec.runtime import native, saved_cache
from localspec.runtime.checkpoint import Checkpoint
from localspec.runtime.handles import cut, make_context
from localspec.runtime.interrupts import deferred_interrupt
from localspec.runtime.layout import SHALLOW_TOKENS, Layout, Wiring
from localspec.runtime.model import Model
from localspec.runtime.taps import Tap


class Context:
    """Invariant: position i of the cache holds `tokens[i]`, unless it has left a sliding window.

    That is sequence 0. Branch n is sequence n + 1, which shares the cells of the first
    `_shared[n]` tokens and, from a `decode` until the next call, may hold a token of its own.
    """

    def __init__(self, model: Model, layout: Layout, threads: int) -> None:
        self.capacity, self.max_batch = layout.capacity, layout.batch
        self.max_outputs, self.max_branches = layout.outputs, layout.sequences - 1
        self.vocabulary_size = model.vocabulary.size
        self.tokens: list[int] = []
        self.logits: NDArray[np.float32] = np.empty((0, self.vocabulary_size), np.float32)
        """What `decode` last returned."""
        self._model, self._layout, self._threads = model, layout, threads
        self.forgets = model.has_state or 0 < model.window < layout.capacity
        self._marked, self._kept = Checkpoint(on_device=True), Checkpoint(on_device=False)
        self._taps: list[Tap] = []
        self.on_reopen: list[Callable[[], None]] = []
        """Called when `handle` has changed."""
        self._shared = [0] * self.max_branches
        self._branches: Sequence[tuple[int, int]] = ()
        # Other kinds of cache could not be carried over when the text grows deep.
        self._shallow = not (layout.flash_attention or model.has_state or model.window)

        with deferred_interrupt() as interrupted:
            self._open(replace(layout, flash_attention=True) if self._shallow else layout)
        snapshots = llama_cpp.llama_n_rs_seq(self.handle)  # 0 where the architecture has none
        self.free_rows: int = 1 + snapshots if model.has_state else layout.batch
        self._allocate_batch()
        if interrupted.is_set():
            self.close()
            raise KeyboardInterrupt

    def _open(self, layout: Layout) -> None:
        self.handle = make_context(self._model, layout, self._threads)
        memory = llama_cpp.llama_get_memory(self.handle)
        assert memory is not None, "models without a cache are refused before this point"
        self._memory = memory
        self._switch_taps_on()

    def tap(self, wiring: Wiring) -> Tap:
        """Log the hidden states that a head reads, from the next batch on."""
        self._taps.append(Tap(self._model, self._layout, wiring))
        self._switch_taps_on()
        return self._taps[-1]

    def untap(self, tap: Tap) -> None:
        self._taps.remove(tap)
        if self.capacity:
            tap.switch(self.handle, on=False)
            self._switch_taps_on()  # Two heads may read one layer.

    def _switch_taps_on(self) -> None:
        for tap in self._taps:
            tap.switch(self.handle, on=True)

    def expect(self, length: int) -> None:
        """The text is about to be so long. Once it is deep, a CPU changes its attention for good.

        That may empty `tokens`, if the cache cannot be carried over.
        """
        if not self._shallow or length <= SHALLOW_TOKENS:
            return
        self._drop_branches()
        self._shallow, self._shared = False, [0] * self.max_branches
        with deferred_interrupt() as interrupted, TemporaryDirectory(prefix="localspec-") as folder:
            path = Path(folder, "cache")
            saved = saved_cache.save_transposed(self.handle, len(self.tokens), path)
            llama_cpp.llama_free(self.handle)  # The plan has room for only one.
            # Should the new one fail to open, nothing may reach the old: no text fits any more.
            self.handle, self._memory = llama_cpp.llama_context_p(0), llama_cpp.llama_memory_t(0)
            self.capacity = 0
            self._open(self._layout)
            self.capacity = self._layout.capacity
            if not (saved and saved_cache.load(self.handle, path)):
                self.rewind(0)
            for reopen in self.on_reopen:
                reopen()
        if interrupted.is_set():
            raise KeyboardInterrupt

    def _allocate_batch(self) -> None:
        self._batch = batch = llama_cpp.llama_batch_init(self.max_batch, 0, 1 + self.max_branches)
        for row in range(self.max_batch):
            batch.seq_id[row][0] = 0
        self._ids, self._positions, self._wanted, self._sequence_counts = (
            np.ctypeslib.as_array(field, (self.max_batch,))
            for field in (batch.token, batch.pos, batch.logits, batch.n_seq_id)
        )

    def decode(
        self, tokens: Sequence[int], outputs: int, branches: Sequence[tuple[int, int]] = ()
    ) -> NDArray[np.float32]:
        """Append `tokens`; return their last `outputs` rows of logits, and one for each branch.

        A branch is a (position, token) that stands in place of one of `tokens` but the first.
        The rows are a view of llama.cpp's buffer, which the next call overwrites.
        """
        start, end = len(self.tokens), len(self.tokens) + len(tokens)
        count, outputs = len(tokens) + len(branches), outputs + len(branches)
        # Beyond either limit llama.cpp aborts the process.
        if not 0 < count <= self.max_batch or not 0 <= outputs <= min(count, self.max_outputs):
            raise ValueError(f"cannot decode {count} tokens with {outputs} outputs")
        if start + count > self.capacity:
            raise ValueError(f"{start} + {count} tokens exceed a context of {self.capacity}")
        if len(branches) > self.max_branches or not all(start < at <= end for at, _ in branches):
            raise ValueError(f"cannot decode the branches {branches} after {start} tokens")
        self._drop_branches()
        self._batch.n_tokens = count
        self._ids[:count] = [*tokens, *(token for _, token in branches)]
        self._positions[:count] = [*range(start, end), *(position for position, _ in branches)]
        self._wanted[: count - outputs] = 0
        self._wanted[count - outputs : count] = 1
        self._sequence_counts[:count] = 1
        self._grow_branches(branches, start, end)
        status = llama_cpp.llama_decode(self.handle, self._batch)
        for row in range(len(tokens), count):
            self._batch.seq_id[row][0] = 0
        native.check(status)
        self.tokens.extend(tokens)
        for tap in self._taps:
            tap.record(self.handle, end, count, outputs, len(branches))
        # Both branches wait for the GPU, so that timing this call times the work.
        if outputs == 0:
            llama_cpp.llama_synchronize(self.handle)
            return np.empty((0, self.vocabulary_size), np.float32)
        logits = llama_cpp.llama_get_logits(self.handle)
        self.logits = np.ctypeslib.as_array(logits, (outputs, self.vocabulary_size))
        return self.logits

    def take_branch(self, index: int) -> None:
        """Make the text end with that branch of the last batch."""
        position, token = self._branches[index]
        self.tokens[position:] = [token]
        for tap in self._taps:
            tap.take_branch(index, position)
        llama_cpp.llama_memory_seq_rm(self._memory, 0, position, -1)
        llama_cpp.llama_memory_seq_cp(self._memory, index + 1, 0, position, -1)

    def mark(self) -> None:
        """Guesses follow, more than `free_rows` can take back."""
        if self._model.has_state:  # A window has a batch of cells to spare.
            self._marked.save(self.handle, len(self.tokens))

    def keep(self) -> None:
        """A later text may part from this one soon after here."""
        if self.forgets:
            self._kept.save(self.handle, len(self.tokens))

    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens.

        Where recurrent state cannot be cut, or a window has moved on too far, that is those up to
        the last `mark` or `keep`, or else none.
        """
        self._drop_branches()
        for tap in self._taps:  # States stay true even if the cache goes further back.
            tap.log.truncate(length)
        length = min(length, len(self.tokens))
        for index, shared in enumerate(self._shared):
            if shared > length:
                self._shared[index] = length
                llama_cpp.llama_memory_seq_rm(self._memory, index + 1, length, -1)
        for checkpoint in (self._marked, self._kept):
            checkpoint.forget_beyond(length)
        del self.tokens[length:]
        # llama.cpp is asked, because an interrupted `decode` may have left more than `tokens`.
        if llama_cpp.llama_memory_seq_pos_max(self._memory, 0) < length or self._cut(length):
            return
        latest = max(self._marked, self._kept, key=lambda checkpoint: checkpoint.length)
        if not (latest.restore(self.handle) and self._cut(latest.length)):
            self._marked.length = self._kept.length = 0
            self.tokens.clear()
            llama_cpp.llama_memory_clear(self._memory, False)

    def _cut(self, length: int) -> bool:
        del self.tokens[length:]
        return cut(self._memory, length, self._model)

    def _grow_branches(self, branches: Sequence[tuple[int, int]], start: int, end: int) -> None:
        """A row attends to the cells of its first sequence, so a branch joins all before it."""
        self._branches, sequences = branches, self._batch.seq_id
        for index, (position, _) in enumerate(branches):
            llama_cpp.llama_memory_seq_cp(self._memory, 0, index + 1, self._shared[index], -1)
            self._shared[index] = start
            sequences[end - start + index][0] = index + 1
            for row in range(position - start):
                sequences[row][self._sequence_counts[row]] = index + 1
                self._sequence_counts[row] += 1

    def _drop_branches(self) -> None:
        for index in range(len(self._branches)):
            llama_cpp.llama_memory_seq_rm(self._memory, index + 1, self._shared[index], -1)
        self._branches = ()

    def close(self) -> None:
        """Call once."""
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self.handle)
