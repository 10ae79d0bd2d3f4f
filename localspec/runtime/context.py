"""A llama.cpp context: the caches of one or more texts, and the calls that extend them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import llama_cpp
import numpy as np

from localspec.runtime.base_context import BaseContext
from localspec.runtime.batches.batch import Batch
from localspec.runtime.batches.image_tokens import ImageChunk, ImageSpans
from localspec.runtime.batches.outputs import logits_of
from localspec.runtime.batches.part import Part, passes
from localspec.runtime.batches.prefill_time import PrefillTime
from localspec.runtime.batches.scores import Logits, Scores
from localspec.runtime.batches.state_log import LogCopy
from localspec.runtime.batches.taps import Tap
from localspec.runtime.batches.tree import Tree
from localspec.runtime.interrupts import deferred_interrupt
from localspec.runtime.layout import Layout, Wiring
from localspec.runtime.library import native
from localspec.runtime.model import Model
from localspec.runtime.saved_state import CacheCopy, Checkpoint, PromptCheckpoints, copy_size


class Context(BaseContext):
    def __init__(self, model: Model, layout: Layout, threads: int) -> None:
        with deferred_interrupt() as interrupted:
            super().__init__(model, layout, threads)
        self.taps: list[Tap] = []
        self.latest: Collection[int] = ()
        """These slots had rows in the last batch."""
        snapshots = llama_cpp.llama_n_rs_seq(self.handle)  # 0 where the architecture has none
        self.max_rollback_rows: int = 1 + snapshots if model.has_state else layout.batch
        self._batch = Batch(layout.batch, layout.branches)
        self.slots = [Slot(self, index) for index in range(layout.slots)]
        if interrupted.is_set():
            self.close()
            raise KeyboardInterrupt

    @property
    def graphs_reused(self) -> int:
        """Count the batches so far for which llama.cpp did not have to build a graph."""
        return int(llama_cpp.llama_perf_context(self.handle).n_reused)

    def tap(self, wiring: Wiring) -> Tap:
        """Log the hidden states that a head reads, from the next batch on."""
        tap = Tap(self.model, self.layout, wiring)
        self.taps.append(tap)
        tap.switch(self.handle, on=True)
        return tap

    def untap(self, tap: Tap) -> None:
        self.taps.remove(tap)
        tap.switch(self.handle, on=False)
        for other in self.taps:  # Two heads may read one layer.
            other.switch(self.handle, on=True)

    def decode(
        self, parts: Mapping[int, Part], meanwhile: Callable[[], None] | None = None
    ) -> list[Logits]:
        """Extend the slots with these numbers in one pass, and return the logits of each part.

        They are views of llama.cpp's buffer, which the next call overwrites. If there are none, a
        GPU may still be at work when this returns.
        """
        trees = {index: Tree(part.parents) for index, part in parts.items()}
        starts = [len(self.slots[index].tokens) for index in parts]
        self._check(parts, trees)
        self._batch.clear()
        for index, part in parts.items():
            self.slots[index].join(self._batch, part, trees[index])
        self.latest = tuple(parts)
        native.check(llama_cpp.llama_decode(self.handle, self._batch.native))
        for index, part in parts.items():
            trunk = [part.tokens[part.stem - 1 + row] for row in trees[index].trunk]
            self.slots[index].tokens += [*part.tokens[: part.stem], *trunk]
        if meanwhile and self.model.on_gpu:  # Nothing so far has waited for it.
            meanwhile()
        for tap in self.taps:
            tap.record(self.handle, parts, starts)
        outputs, size = sum(part.outputs for part in parts.values()), self.model.vocabulary.size
        if outputs and not self.has_shortlists:
            logits = logits_of(self.handle, outputs, size)
        else:
            logits = np.empty((outputs, 0), np.float32)
        for index, part in parts.items():
            self.slots[index].logits = logits[: part.outputs]
            logits = logits[part.outputs :]
        return [self.slots[index].logits for index in parts]

    def score(self, texts: Mapping[int, Sequence[int]]) -> list[Scores]:
        """Extend the slots with these numbers, in few passes, and score the token after each."""
        rows, scores = {index: len(tokens) for index, tokens in texts.items()}, dict[int, Scores]()
        for slots in passes(rows, self.layout.batch, even=self.model.has_state):
            self.decode({index: Part(texts[index], 1) for index in slots})
            for output, end in enumerate(accumulate(rows[index] for index in slots)):
                scores[slots[output]] = self.scores(end - 1, output)
        return [scores[index] for index in texts]

    def _check(self, parts: Mapping[int, Part], trees: Mapping[int, Tree]) -> None:
        """Beyond these limits llama.cpp aborts the process, or spoils a recurrent state."""
        rows = [part.rows for part in parts.values()]
        outputs = sum(part.outputs for part in parts.values())
        is_sound = all(0 <= p.outputs <= len(p.tokens) > 0 for p in parts.values())
        if not is_sound or sum(rows) > self.layout.batch or outputs > self.layout.outputs:
            raise ValueError(f"cannot decode {sum(rows)} tokens with {outputs} outputs")
        if self.model.has_state and len(set(rows)) > 1:
            raise ValueError(f"cannot decode unequal parts, {rows}, with recurrent state")
        for index, part in parts.items():
            if (start := len(self.slots[index].tokens)) + part.rows > self.capacity:
                raise ValueError(
                    f"{start} + {part.rows} tokens exceed a context of {self.capacity}"
                )
            is_scored = len(part.parents) < part.outputs or not part.parents
            if trees[index].branches > self.layout.branches or not is_scored:
                raise ValueError(f"cannot decode the tree {part.parents}")

    def close(self) -> None:
        self._batch.close()
        super().close()


class SlotCopy(NamedTuple):
    """This copy in RAM fits any slot of the context that it came from."""

    tokens: list[int]
    cache: CacheCopy
    checkpoints: list[Checkpoint]
    """Their bytes are the slot's own, which never change."""
    logs: list[LogCopy]
    reproducible_length: int
    images: list[tuple[int, int, int]]


class Slot:
    """Invariant: the cache holds `tokens[i]` at `_at(i)`, unless it has left a sliding window.

    That position is i, except after an image. The cache is sequence `index`. Each branch has a
    sequence of its own, which shares the cells of the first `_shared[n]` tokens and, from a
    `decode` until the next call, holds its path of that batch's tree.
    """

    def __init__(self, context: Context, index: int) -> None:
        self.context, self.index = context, index
        self._model, layout = context.model, context.layout
        self.max_batch, self.max_outputs = layout.batch, layout.outputs
        # With experts in RAM, a GPU uploads all of them for each batch of a prefill.
        self.min_prefill_rows = 128 if self._model.on_gpu else 8
        self.max_branches, self.max_rollback_rows = layout.branches, context.max_rollback_rows
        self.vocabulary_size = self._model.vocabulary.size
        self.needs_checkpoints = self._model.has_state or 0 < self._model.window < layout.capacity
        self.shares_cells = layout.shared_cache and not (
            self._model.has_state or self._model.window
        )
        self.prefill_time = PrefillTime()
        self.tokens: list[int] = []
        self.images = ImageSpans()
        self.reproducible_length = 0
        """The engine raises this, and every cut lowers it to the text that is left."""
        self.logits: Logits = np.empty((0, self.vocabulary_size), np.float32)
        self._step_checkpoint = Checkpoint(on_device=True)
        self.checkpoints = PromptCheckpoints(layout.checkpoints)
        first = layout.slots + index * layout.branches
        self._branch_sequences = range(first, first + layout.branches)
        self._shared = [0] * layout.branches
        self._start, self._part, self._tree = 0, Part((), 0), Tree()  # of the last batch
        self._branches_in_use = 0
        self.score = context.score

    @property
    def capacity(self) -> int:
        return self.context.capacity

    def decode(
        self,
        tokens: Sequence[int],
        outputs: int,
        parents: Sequence[int] = (),
        meanwhile: Callable[[], None] | None = None,
    ) -> Logits:
        return self.context.decode({self.index: Part(tokens, outputs, parents)}, meanwhile)[0]

    def wait(self) -> None:
        llama_cpp.llama_synchronize(self.context.handle)

    def decode_image(self, chunk: ImageChunk) -> None:
        """A head gets no states for its rows, and so begins again after it."""
        context, start = self.context, len(self.tokens)
        if start + len(chunk.tokens) > self.capacity:
            raise ValueError(f"an image after {start} tokens exceeds a context of {self.capacity}")
        self._drop_branches()
        self.images.add(start, chunk)
        self.tokens += chunk.tokens
        context.latest = (self.index,)
        try:
            chunk.evaluate(context.handle, self.index, self._at(start))
        except BaseException:  # It is not known how many of its rows the cache has.
            self.rewind(start)
            raise

    def join(self, batch: Batch, part: Part, tree: Tree) -> None:
        self._drop_branches()
        self._start, self._part, self._tree = (start := len(self.tokens)), part, tree
        count = self._branches_in_use = tree.branches
        # llama.cpp builds a new graph if the number of sequences changes, so those that have no
        # branch share the stem too. Beside other slots, they would widen its attention.
        if part.outputs > 1 and len(self.context.slots) == 1:
            count = self.max_branches
        for index, sequence in enumerate(sequences := self._branch_sequences[:count]):
            if self._shared[index] < start:
                first = self._at(self._shared[index])
                llama_cpp.llama_memory_seq_cp(self.context.memory, self.index, sequence, first, -1)
            self._shared[index] = start + part.stem
        batch.add(part, tree, self._at(start), [self.index, *sequences])

    def commit(self, path: Sequence[int]) -> None:
        """Keep these rows of the last batch's tree, which lead down from its root."""
        part, memory, start = self._part, self.context.memory, self._start + self._part.stem
        if path and (branch := self._tree.path_of[path[-1]]):
            self.tokens[start:] = [part.tokens[part.stem - 1 + row] for row in path]
            sequence = self._branch_sequences[branch - 1]
            llama_cpp.llama_memory_seq_rm(memory, self.index, self._at(start), -1)
            llama_cpp.llama_memory_seq_cp(memory, sequence, self.index, self._at(start), -1)
        for tap in self.context.taps if path else ():
            tap.commit(self.index, path, start)
        self.rewind(start + len(path))

    def checkpoint_step(self) -> None:
        """Prepare for a draft that is longer than `max_rollback_rows` can take back."""
        if self._model.has_state:  # A window has a batch of cells to spare.
            self._step_checkpoint.save(self.context.handle, self.index, len(self.tokens))

    def checkpoint_prompt(
        self, boundaries: Sequence[int] = (), *, and_restore: bool = False
    ) -> None:
        """A later text may part from this one soon after here."""
        if not self.needs_checkpoints:
            return
        handle, length = self.context.handle, len(self.tokens)
        self.checkpoints.save(handle, self.index, length, boundaries)
        if not (and_restore and self._model.window):
            return
        latest = self.checkpoints.within(length)
        if 0 < latest.length == length:
            is_restored = latest.restore(handle, self.index)
            assert is_restored, "the cells that were just saved have room"

    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens.

        Where recurrent state cannot be cut, or a window has moved on too far, that is those up to
        the last `checkpoint_step` or `checkpoint_prompt`, or else none.
        """
        context, length = self.context, self.images.whole(length)
        # Snapshots count positions, and with M-RoPE all rows of an image have the same one.
        is_cuttable = self.index in context.latest and not self.images.reach_beyond(length)
        for tap in context.taps:  # States stay true even if the cache goes further back.
            tap.logs[self.index].truncate(length)
        length = min(length, len(self.tokens))
        self.leave_branches(length)
        for checkpoint in (self._step_checkpoint, self.checkpoints):
            checkpoint.forget_beyond(length)
        self._shorten(length)
        # llama.cpp is asked, because an interrupted `decode` may have left more than `tokens`.
        if llama_cpp.llama_memory_seq_pos_max(context.memory, self.index) < self._at(length):
            return
        # Another text's batch may have moved a recurrent state, and left its snapshots behind.
        if (not self._model.has_state or is_cuttable) and self._cut(length):
            return
        latest = max(
            self._step_checkpoint, self.checkpoints.within(length), key=attrgetter("length")
        )
        if not (latest.restore(context.handle, self.index) and self._cut(latest.length)):
            self._step_checkpoint.forget_beyond(0)
            self.checkpoints.forget_beyond(0)
            self._cut(0)

    def leave_branches(self, length: int = 0) -> None:
        self._drop_branches()
        for index, sequence in enumerate(self._branch_sequences):
            if self._shared[index] > length:
                self._shared[index] = length
                llama_cpp.llama_memory_seq_rm(self.context.memory, sequence, self._at(length), -1)

    def copy_size(self) -> int:
        logs = sum(tap.logs[self.index].size for tap in self.context.taps)
        return copy_size(self.context.handle, self.index) + self.checkpoints.size + logs

    def copy(self) -> SlotCopy:
        self.leave_branches()
        return self._with_cache(CacheCopy.of(self.context.handle, self.index))

    def restore(self, saved: SlotCopy) -> None:
        """The slot is left empty if llama.cpp will not take the copy."""
        self.rewind(0)
        self.context.latest = ()
        if saved.tokens and saved.cache.restore(self.context.handle, self.index):
            self._take_text(saved)

    def follow(self, other: "Slot") -> None:
        """Take another slot's text. Where its cells can be shared, nothing is copied."""
        if not self.shares_cells:
            return self.restore(other.copy())
        self.rewind(0)
        llama_cpp.llama_memory_seq_cp(self.context.memory, other.index, self.index, -1, -1)
        return self._take_text(other._with_cache(CacheCopy(np.empty(0, np.uint8))))

    def _with_cache(self, cache: CacheCopy) -> SlotCopy:
        logs = [tap.logs[self.index].copy() for tap in self.context.taps]
        checkpoints, images = list(self.checkpoints), list(self.images.spans)
        return SlotCopy(
            list(self.tokens), cache, checkpoints, logs, self.reproducible_length, images
        )

    def _take_text(self, saved: SlotCopy) -> None:
        self.tokens[:], self.images = saved.tokens, ImageSpans(saved.images)
        self.checkpoints = PromptCheckpoints(self.context.layout.checkpoints, saved.checkpoints)
        self.reproducible_length = saved.reproducible_length
        for tap, log in zip(self.context.taps, saved.logs, strict=True):
            tap.logs[self.index].restore(log)

    def _at(self, index: int) -> int:
        return self.images.position(index)

    def _shorten(self, length: int) -> None:
        del self.tokens[length:]
        self.images.cut(length)
        self.reproducible_length = min(self.reproducible_length, length)

    def _cut(self, length: int) -> bool:
        self._shorten(length)
        return self.context.cut(self.index, self._at(length))

    def _drop_branches(self) -> None:
        for index, sequence in enumerate(self._branch_sequences[: self._branches_in_use]):
            llama_cpp.llama_memory_seq_rm(
                self.context.memory, sequence, self._at(self._shared[index]), -1
            )
        self._branches_in_use = 0
