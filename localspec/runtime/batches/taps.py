"""Reading a target's hidden states as it decodes."""

from collections.abc import Mapping, Sequence

import llama_cpp
import numpy as np

from localspec.runtime.batches.outputs import view
from localspec.runtime.batches.part import Part
from localspec.runtime.batches.state_log import StateLog, States
from localspec.runtime.layout import FINAL_STATE, Layout, Wiring
from localspec.runtime.model import Model


class Tap:
    """A tap serves one head. One that the architecture lacks aborts, so check the headers first."""

    def __init__(self, target: Model, layout: Layout, wiring: Wiring) -> None:
        self._layers = wiring.layers or (FINAL_STATE,)
        self._outputs_only = wiring.shares_cache  # The target can then skip work on other rows.
        self._width: int = llama_cpp.llama_model_n_embd(target.handle)
        if wiring.is_nextn:
            self._width = llama_cpp.llama_model_n_embd_out(target.handle)
        width = self._width * len(self._layers)
        capacity = wiring.logged_tokens(width, layout)
        self.logs = [StateLog(capacity, width) for _ in range(layout.slots)]
        self._trees: dict[int, States] = {}  # from each slot's root on, until the next batch

    def switch(self, context: llama_cpp.llama_context_p, *, on: bool) -> None:
        for layer in self._layers:
            if layer == FINAL_STATE:
                llama_cpp.llama_set_embeddings_nextn(context, on, on and self._outputs_only)
            else:
                llama_cpp.llama_set_embeddings_layer_inp(context, layer, on)

    def record(
        self, context: llama_cpp.llama_context_p, parts: Mapping[int, Part], starts: Sequence[int]
    ) -> None:
        """Log each part's stem. Its first token has the index that `starts` gives."""
        counts = [part.outputs if self._outputs_only else part.rows for part in parts.values()]
        if not (count := sum(counts)):
            return
        buffers = [
            llama_cpp.llama_get_embeddings_nextn(context)
            if layer == FINAL_STATE
            else llama_cpp.llama_get_embeddings_layer_inp(context, layer)
            for layer in self._layers
        ]
        layers = [view(each, count, self._width) for each in buffers]
        states = np.hstack(layers) if len(layers) > 1 else layers[0]
        for (slot, part), start, rows in zip(parts.items(), starts, counts, strict=True):
            stem = rows - len(part.parents)
            self.logs[slot].write(start + part.rows - rows, states[:stem])
            self._trees[slot], states = states[stem - 1 : rows], states[rows:]

    def commit(self, slot: int, path: Sequence[int], start: int) -> None:
        self.logs[slot].write(start, self._trees[slot][list(path)])
