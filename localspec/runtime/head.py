"""A draft head's context in llama.cpp."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from localspec.runtime.base_context import BaseContext
from localspec.runtime.batches.outputs import logits_of, shortlist_of, view
from localspec.runtime.batches.scores import Scores
from localspec.runtime.batches.state_log import StateLog, States
from localspec.runtime.context import Context
from localspec.runtime.layout import Layout, Wiring
from localspec.runtime.library import native
from localspec.runtime.model import Model
from localspec.runtime.saved_state import CacheCopy
from localspec.runtime.subset.slots import Subsets
from localspec.runtime.subset.tables import StoredLayer


class HeadContext(BaseContext):
    def __init__(
        self, model: Model, wiring: Wiring, layout: Layout, target: Context, threads: int
    ) -> None:
        super().__init__(model, layout, threads, head=(wiring, target))
        self.wiring, self._target = wiring, target
        self._tap = target.tap(wiring)
        self.slots = [HeadSlot(self, index, log) for index, log in enumerate(self._tap.logs)]
        self.subsets: Subsets | None = None

    def open_subsets(self, stored: StoredLayer) -> None:
        """Call this if the layout has a subset. Until then, the whole layer is scored."""
        if self.editor and self.editor.layer:
            vocabulary = self._target.model.vocabulary
            self.subsets = Subsets(self.editor, vocabulary, stored, self._forget_graph)
        else:
            native.log.debug("The head's graph has another output layer, and scores all of it.")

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
    """Each batch takes the positions that follow its cache, or the target's if it shares that.

    What the methods return is valid until the next call, on any slot of the context.
    """

    def __init__(self, context: HeadContext, index: int, states: StateLog) -> None:
        self._context, self._index, self.states = context, index, states
        self._model, self._wiring = context.model, context.wiring
        self.max_batch = context.layout.batch
        self._width: int = llama_cpp.llama_model_n_embd_out(context.model.handle)
        self._state_rows = self._first_output = 0

    @property
    def capacity(self) -> int:
        return self._context.capacity

    @property
    def length(self) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._context.memory, self._index)) + 1

    def start(self, tokens: Sequence[int]) -> None:
        if self._context.subsets:
            self._context.subsets.start(self._index, tokens)

    def follow(self, tokens: Sequence[int]) -> None:
        """Fit the slot's subset to its text, which has only grown since `start`."""
        if self._context.subsets:
            self._context.subsets.follow(self._index, tokens)

    def decode(self, tokens: Sequence[int] | None, states: States | None, outputs: int) -> None:
        """Decode a row for each token, state, or pair of them. The last `outputs` get results.

        A GPU may still be at work when this returns.
        """
        if outputs > self._context.layout.shortlists:  # That could abort llama.cpp.
            raise ValueError(f"cannot give {outputs} outputs")
        batch = self._batch(tokens, states, outputs)
        native.check(llama_cpp.llama_decode(self._context.handle, batch))

    def wait(self) -> None:
        llama_cpp.llama_synchronize(self._context.handle)

    def encode(self, states: States) -> States:
        """llama.cpp sets memory aside for each row's logits, so few rows go at once."""
        encoded = np.empty((len(states), self._width), np.float32)
        most = self._context.layout.outputs
        for start in range(0, len(states), most):
            batch = self._batch(None, part := states[start : start + most], len(part))
            native.check(llama_cpp.llama_encode(self._context.handle, batch))
            encoded[start : start + most] = self.own_states()
        return encoded

    def scores(self, output: int) -> Scores:
        handle, size = self._context.handle, self._model.vocabulary.size
        if self._context.has_shortlists:
            return shortlist_of(handle, self._first_output + output, size)
        logits: Scores = logits_of(handle, output + 1, size)[output]
        return logits

    def own_states(self) -> States:
        """Return its state for each row of the last batch, or at least for each output."""
        states = llama_cpp.llama_get_embeddings_nextn(self._context.handle)
        return view(states, self._state_rows, self._width)

    def select_layer(self, layer: int) -> None:
        llama_cpp.llama_set_nextn_layer_offset(self._context.handle, layer)

    def rewind(self, length: int) -> None:
        """Keep at most `length` rows: none, if a sliding window has moved on too far."""
        if not self._wiring.shares_cache and not self._context.cut(self._index, length):
            self._context.cut(self._index, 0)

    def copy(self) -> CacheCopy | None:
        """Return None if it has no cache of its own, or nothing in it."""
        has_rows = not self._wiring.shares_cache and self.length
        return CacheCopy.of(self._context.handle, self._index) if has_rows else None

    def restore(self, saved: CacheCopy | None) -> None:
        self.rewind(0)
        if saved:
            saved.restore(self._context.handle, self._index)

    def _batch(
        self, tokens: Sequence[int] | None, states: States | None, outputs: int
    ) -> llama_cpp.llama_batch:
        count = len(tokens or ()) if states is None else len(states)
        if not 0 < count <= self.max_batch:  # That would abort llama.cpp.
            raise ValueError(f"cannot decode {count} rows")
        self._state_rows = count if self._wiring.states_for_all_rows else outputs
        self._first_output = count - outputs
        batch = llama_cpp.llama_batch(n_tokens=count)
        # ctypes keeps each array alive for as long as the batch.
        batch.logits = (ctypes.c_int8 * count)(*[0] * (count - outputs), *[1] * outputs)
        if self._index:  # Otherwise these are the defaults.
            sequence = ctypes.pointer(llama_cpp.llama_seq_id(self._index))
            sequences: Any = (type(sequence) * count)(*[sequence] * count)
            batch.n_seq_id, batch.seq_id = (ctypes.c_int * count)(*[1] * count), sequences
        if tokens is not None:
            batch.token = (llama_cpp.llama_token * count)(*tokens)
        if states is not None:
            values = np.ascontiguousarray(states, np.float32)
            batch.embd = (ctypes.c_float * values.size).from_buffer(values.data)
        return batch
