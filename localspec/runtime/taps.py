"""Reading a target's hidden states as it decodes."""

import llama_cpp
import numpy as np

from localspec.runtime.layout import FINAL_STATE, Layout, Wiring
from localspec.runtime.model import Model
from localspec.runtime.state_log import StateLog, States


class Tap:
    """For one head. A tap that the architecture lacks aborts, so check the headers first."""

    def __init__(self, target: Model, layout: Layout, wiring: Wiring) -> None:
        self._layers = wiring.layers or (FINAL_STATE,)
        self._outputs_only = wiring.shares_cache  # The target can then skip work on other rows.
        self._width: int = (
            llama_cpp.llama_model_n_embd_out if wiring.is_mtp else llama_cpp.llama_model_n_embd
        )(target.handle)
        width = self._width * len(self._layers)
        self.log = StateLog(wiring.logged_tokens(width, layout), width)
        self._branches: States = np.empty((0, width), np.float32)

    def switch(self, context: llama_cpp.llama_context_p, *, on: bool) -> None:
        for layer in self._layers:
            if layer == FINAL_STATE:
                llama_cpp.llama_set_embeddings_nextn(context, on, on and self._outputs_only)
            else:
                llama_cpp.llama_set_embeddings_layer_inp(context, layer, on)

    def record(
        self, context: llama_cpp.llama_context_p, end: int, rows: int, outputs: int, branches: int
    ) -> None:
        """After a batch that made the text `end` long. Both counts include its branches."""
        if not (count := outputs if self._outputs_only else rows):
            return
        buffers = [
            llama_cpp.llama_get_embeddings_nextn(context)
            if layer == FINAL_STATE
            else llama_cpp.llama_get_embeddings_layer_inp(context, layer)
            for layer in self._layers
        ]
        states = np.hstack([np.ctypeslib.as_array(each, (count, self._width)) for each in buffers])
        trunk = count - branches
        self.log.write(end - trunk, states[:trunk])
        self._branches = states[trunk:]

    def take_branch(self, index: int, position: int) -> None:
        self.log.write(position, self._branches[index : index + 1])
