"""A llama.cpp context: the caches of one or more texts, and the calls that extend them."""

from collections.abc import Collection, Mapping

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from localspec.runtime import native
from localspec.runtime.batch import Batch
from localspec.runtime.handles import make_context
from localspec.runtime.interrupts import deferred_interrupt
from localspec.runtime.layout import Layout, Wiring
from localspec.runtime.model import Model
from localspec.runtime.part import Part
from localspec.runtime.slot import Slot
from localspec.runtime.taps import Tap


class Context:
    def __init__(self, model: Model, layout: Layout, threads: int) -> None:
        self.model, self.layout = model, layout
        self.capacity = layout.capacity
        """Of each slot."""
        self.taps: list[Tap] = []
        self.latest: Collection[int] = ()
        """The slots that had rows in the last batch."""

        with deferred_interrupt() as interrupted:
            self.handle = make_context(model, layout, threads)
        memory = llama_cpp.llama_get_memory(self.handle)
        assert memory is not None, "models without a cache are refused before this point"
        self.memory = memory
        snapshots = llama_cpp.llama_n_rs_seq(self.handle)  # 0 where the architecture has none
        self.free_rows: int = 1 + snapshots if model.has_state else layout.batch
        self._batch = Batch(layout.batch, layout.branches)
        self.slots = [Slot(self, index) for index in range(layout.slots)]
        if interrupted.is_set():
            self.close()
            raise KeyboardInterrupt

    def tap(self, wiring: Wiring) -> Tap:
        """Log the hidden states that a head reads, from the next batch on."""
        self.taps.append(Tap(self.model, self.layout, wiring))
        self._switch_taps_on()
        return self.taps[-1]

    def untap(self, tap: Tap) -> None:
        self.taps.remove(tap)
        tap.switch(self.handle, on=False)
        self._switch_taps_on()  # Two heads may read one layer.

    def _switch_taps_on(self) -> None:
        for tap in self.taps:
            tap.switch(self.handle, on=True)

    def decode(self, parts: Mapping[int, Part]) -> list[NDArray[np.float32]]:
        """Extend the slots with these numbers, in one pass. Returns the logits of each part.

        They are views of llama.cpp's buffer, which the next call overwrites.
        """
        self._check(parts)
        self._batch.clear()
        for index, part in parts.items():
            self.slots[index].join(self._batch, part)
        self.latest = tuple(parts)
        native.check(llama_cpp.llama_decode(self.handle, self._batch.native))
        for index, part in parts.items():
            self.slots[index].tokens.extend(part.tokens)
        for tap in self.taps:
            tap.record(self.handle, parts, [len(self.slots[index].tokens) for index in parts])
        ends = np.cumsum([part.scored_rows for part in parts.values()]).tolist()
        shape = (ends[-1], self.model.vocabulary.size)
        # Both branches wait for the GPU, so that timing this call times the work.
        if ends[-1]:
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.handle), shape)
        else:
            llama_cpp.llama_synchronize(self.handle)
            logits = np.empty(shape, np.float32)
        for index, start, end in zip(parts, [0, *ends], ends, strict=False):
            self.slots[index].logits = logits[start:end]
        return [self.slots[index].logits for index in parts]

    def _check(self, parts: Mapping[int, Part]) -> None:
        """Beyond these limits llama.cpp aborts the process, or spoils a recurrent state."""
        rows = [part.rows for part in parts.values()]
        outputs = sum(part.scored_rows for part in parts.values())
        is_sound = all(0 <= p.outputs <= len(p.tokens) > 0 for p in parts.values())
        if not is_sound or sum(rows) > self.layout.batch or outputs > self.layout.outputs:
            raise ValueError(f"cannot decode {sum(rows)} tokens with {outputs} outputs")
        if self.model.has_state and len(set(rows)) > 1:
            raise ValueError(f"cannot decode unequal parts, {rows}, with recurrent state")
        for index, (tokens, _, branches) in parts.items():
            start, count = len(self.slots[index].tokens), parts[index].rows
            if start + count > self.capacity:
                raise ValueError(f"{start} + {count} tokens exceed a context of {self.capacity}")
            are_inside = all(start < at <= start + len(tokens) for at, _ in branches)
            if len(branches) > self.layout.branches or not are_inside:
                raise ValueError(f"cannot decode the branches {branches} after {start} tokens")

    def close(self) -> None:
        """Call once."""
        self._batch.close()
        llama_cpp.llama_free(self.handle)
