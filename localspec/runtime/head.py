"""A draft head's context in llama.cpp."""

import ctypes
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import llama_cpp
import numpy as np

from localspec.runtime.base_context import BaseContext
from localspec.runtime.batches.outputs import view
from localspec.runtime.batches.part import HeadOutput, HeadPart, passes
from localspec.runtime.batches.state_log import StateLog, States
from localspec.runtime.context import Context
from localspec.runtime.layout import Layout, Wiring
from localspec.runtime.library import native
from localspec.runtime.model import Model
from localspec.runtime.saved_state import CacheCopy
from localspec.runtime.subset.slots import Subsets
from localspec.runtime.subset.tables import StoredLayer

_NO_STATES: States = np.empty((0, 0), np.float32)


class HeadContext(BaseContext):
    def __init__(
        self, model: Model, wiring: Wiring, layout: Layout, target: Context, threads: int
    ) -> None:
        super().__init__(model, layout, threads, head=(wiring, target))
        self.wiring, self._target = wiring, target
        self._tap = target.tap(wiring)
        self.slots = [HeadSlot(self, index, log) for index, log in enumerate(self._tap.logs)]
        self.subsets: Subsets | None = None
        self._width: int = llama_cpp.llama_model_n_embd_out(model.handle)
        self._sequences = [ctypes.pointer(llama_cpp.llama_seq_id(it.index)) for it in self.slots]

    def decode(self, parts: Mapping[int, HeadPart]) -> list[HeadOutput]:
        """Extend the slots with these numbers, in few passes.

        If nothing is read, a GPU may still be at work when this returns.
        """
        layout, outputs = self.layout, dict[int, HeadOutput]()
        most = layout.batch if self.wiring.is_nextn else layout.outputs
        for kind in dict.fromkeys(part.kind for part in parts.values()):
            rows = {slot: part.rows for slot, part in parts.items() if part.kind == kind}
            for slots in passes(rows, most, even=not layout.shared_cache):
                outputs.update(zip(slots, self._pass({it: parts[it] for it in slots}), strict=True))
        return [outputs[slot] for slot in parts]

    def encode(self, texts: Mapping[int, States]) -> list[States]:
        """llama.cpp sets memory aside for each row's logits, so few rows go at once."""
        states, most = np.concatenate(list(texts.values())), self.layout.outputs
        encoded = np.empty((len(states), self._width), np.float32)
        for start in range(0, len(states), most):
            rows = len(some := states[start : start + most])
            batch = self._batch({0: HeadPart(None, some, rows)})
            native.check(llama_cpp.llama_encode(self.handle, batch))
            encoded[start : start + most] = self._own_states(rows)
        return np.split(encoded, list(accumulate(map(len, texts.values())))[:-1])

    def _pass(self, parts: Mapping[int, HeadPart]) -> list[HeadOutput]:
        first, *_ = each = list(parts.values())
        if any(part.outputs > self.layout.shortlists for part in each):  # That could abort.
            raise ValueError(f"cannot give {[part.outputs for part in each]} outputs")
        if self.wiring.has_several_layers:
            llama_cpp.llama_set_nextn_layer_offset(self.handle, first.layer)
        native.check(llama_cpp.llama_decode(self.handle, self._batch(parts)))
        ends = list(accumulate(part.rows for part in each))
        output_ends = list(accumulate(part.outputs for part in each))
        state_ends = ends if self.wiring.states_for_all_rows else output_ends
        return [
            HeadOutput(
                [self.scores(end - back, output - back) for back in range(part.scored, 0, -1)],
                self._own_states(state)[-part.own :].copy() if part.own else _NO_STATES,
            )
            for part, end, output, state in zip(each, ends, output_ends, state_ends, strict=True)
        ]

    def _own_states(self, rows: int) -> States:
        return view(llama_cpp.llama_get_embeddings_nextn(self.handle), rows, self._width)

    def _batch(self, parts: Mapping[int, HeadPart]) -> llama_cpp.llama_batch:
        rows = [part.rows for part in parts.values()]
        if not all(rows) or (count := sum(rows)) > self.layout.batch:  # That would abort llama.cpp.
            raise ValueError(f"cannot decode {rows} rows")
        tokens, wanted, sequences = list[int](), list[int](), list[Any]()
        for slot, part in parts.items():
            tokens += part.tokens or ()
            wanted += [0] * (part.rows - part.outputs) + [1] * part.outputs
            sequences += [self._sequences[slot]] * part.rows
        batch = llama_cpp.llama_batch(n_tokens=count)
        # ctypes keeps each array alive for as long as the batch.
        batch.logits = (ctypes.c_int8 * count)(*wanted)
        batch.n_seq_id = (ctypes.c_int * count)(*[1] * count)
        batch.seq_id = (type(sequences[0]) * count)(*sequences)
        if tokens:
            batch.token = (llama_cpp.llama_token * count)(*tokens)
        if states := [part.states for part in parts.values() if part.states is not None]:
            values = np.concatenate(states, dtype=np.float32)
            batch.embd = (ctypes.c_float * values.size).from_buffer(values.data)
        return batch

    def open_subsets(self, stored: StoredLayer) -> None:
        """`subsets` stays None if the graph does not end in the layer that the layout names."""
        if self.editor and self.editor.layer:
            vocabulary = self._target.model.vocabulary
            self.subsets = Subsets(self.editor, vocabulary, stored, self._forget_graph)

    def _forget_graph(self) -> None:
        """llama.cpp reuses no graph from before a change of this setting."""
        masked = not self.wiring.states_for_all_rows
        for is_on in (False, True):
            llama_cpp.llama_set_embeddings_nextn(self.handle, is_on, masked)

    def close(self) -> None:
        """Call once, before closing the target."""
        self._target.untap(self._tap)
        super().close()
        if self.subsets:
            self.subsets.close()


class HeadSlot:
    """Each part takes the positions that follow its cache, or the target's if it shares that."""

    def __init__(self, context: HeadContext, index: int, states: StateLog) -> None:
        self._context, self.index, self.states = context, index, states
        self._wiring, self.max_batch = context.wiring, context.layout.batch
        self.decode, self.encode = context.decode, context.encode
        """These are equal for all slots that can share a batch."""

    @property
    def capacity(self) -> int:
        return self._context.capacity

    @property
    def length(self) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._context.memory, self.index)) + 1

    def start(self, tokens: Sequence[int]) -> None:
        if self._context.subsets:
            self._context.subsets.start(self.index, tokens)

    def follow(self, tokens: Sequence[int]) -> None:
        """Fit the slot's subset to its text, which has only grown since `start`."""
        if self._context.subsets:
            self._context.subsets.follow(self.index, tokens)

    def wait(self) -> None:
        llama_cpp.llama_synchronize(self._context.handle)

    def rewind(self, length: int) -> None:
        """Keep at most `length` rows: none, if a sliding window has moved on too far."""
        if not self._wiring.shares_cache and not self._context.cut(self.index, length):
            self._context.cut(self.index, 0)

    def copy(self) -> CacheCopy | None:
        """Return None if it has no cache of its own, or nothing in it."""
        has_rows = not self._wiring.shares_cache and self.length
        return CacheCopy.of(self._context.handle, self.index) if has_rows else None

    def restore(self, saved: CacheCopy | None) -> None:
        self.rewind(0)
        if saved:
            saved.restore(self._context.handle, self.index)
