"""What the llama.cpp contexts of targets, drafts, heads and embedding models share."""

import ctypes
from typing import Any

import llama_cpp

from localspec.errors import AllocationError, CacheTypeError, LocalspecError
from localspec.runtime.batches.outputs import logits_of, shortlist_of
from localspec.runtime.batches.scores import Scores
from localspec.runtime.layout import SHORTLIST, Layout, Wiring
from localspec.runtime.library import native
from localspec.runtime.model import Model
from localspec.runtime.subset.graph import GraphEditor

_KV_TYPES = {
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8_0": llama_cpp.GGML_TYPE_Q8_0,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}


class BaseContext:
    def __init__(
        self,
        model: Model,
        layout: Layout,
        threads: int,
        head: tuple[Wiring, "BaseContext"] | None = None,
    ) -> None:
        """For a head, `head` is its wiring and its target's context."""
        self.model, self.layout = model, layout
        self.capacity = layout.capacity
        self.has_shortlists = layout.has_samplers(on_gpu=model.on_gpu)
        self.editor = GraphEditor(layout.subset, layout) if layout.subset else None
        params = _parameters(model, layout, threads)
        if head:
            wiring, target = head
            params.ctx_other = target.handle
            if wiring.is_nextn:
                params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        else:
            params.moe_cache_size = model.expert_cache
            params.moe_cache_cpu_share = layout.expert_cpu_share
        sequences = layout.sequences if self.has_shortlists else 0
        self._samplers = _shortlisting(sequences, self.editor, ranks=model.on_gpu)
        if self._samplers:
            params.samplers, params.n_samplers = self._samplers, len(self._samplers)
            params.n_outputs_max_per_seq = layout.shortlists

        native.take_error()
        if not (handle := llama_cpp.llama_init_from_model(model.handle, params)):
            _free_samplers(self._samplers)
            raise _refusal(model, layout)
        self.handle: llama_cpp.llama_context_p = llama_cpp.llama_context_p(handle)
        self.memory: Any = llama_cpp.llama_get_memory(self.handle)
        """Only an embedding model may have none."""
        if not (layout.pooling or self.memory):
            BaseContext.close(self)  # A subclass has opened nothing yet.
            raise LocalspecError(
                f"{model.name} keeps no cache, so it does not write token by token.",
                "Choose a chat model.",
            )
        if head:
            llama_cpp.llama_set_embeddings_nextn(self.handle, True, not wiring.states_for_all_rows)
            llama_cpp.llama_set_causal_attn(self.handle, wiring.causal)
        else:  # A head inside the target's file shares its weights, and not its adapters.
            model.adapt(self.handle)

    def scores(self, row: int, output: int) -> Scores:
        """Copy the scores of this row of the last batch, which is that one of its outputs."""
        size = self.model.vocabulary.size
        if self.has_shortlists:
            return shortlist_of(self.handle, row, size)
        logits: Scores = logits_of(self.handle, output + 1, size)[output].copy()
        return logits

    def cut(self, sequence: int, length: int) -> bool:
        """Cut a sequence's cache, and return False if what is left cannot go on from `length`."""
        if not llama_cpp.llama_memory_seq_rm(self.memory, sequence, length, -1):
            return False
        # Recurrent state is never cut further back than the last batch, which a window survives.
        if not self.model.window or self.model.has_state or not length:
            return True
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self.memory, sequence)  # or -1 for none
        return 0 <= oldest <= max(0, length - self.model.window + 1)

    def close(self) -> None:
        llama_cpp.llama_free(self.handle)
        _free_samplers(self._samplers)


def _parameters(model: Model, layout: Layout, threads: int) -> llama_cpp.llama_context_params:
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_ctx = layout.cells
    params.n_batch = params.n_ubatch = layout.batch
    params.n_outputs_max = layout.outputs
    params.n_seq_max, params.kv_unified = layout.sequences, layout.shared_cache
    params.n_rs_seq = layout.snapshots
    params.n_threads = params.n_threads_batch = threads
    params.type_k = params.type_v = _KV_TYPES[layout.kv_type]
    params.offload_kqv = params.op_offload = model.on_gpu
    params.swa_full = False  # Sliding-window layers keep their window and one batch.
    if layout.pooling:
        params.embeddings, params.pooling_type = True, layout.pooling
    return params


def _refusal(model: Model, layout: Layout) -> LocalspecError:
    reason = native.take_error()
    cause = f"llama.cpp cannot make a context of {layout.cells:,} tokens for {model.name}"
    if native.means_out_of_memory(reason):
        return AllocationError(f"{cause}: {reason}.")
    if layout.kv_type != "f16":
        return CacheTypeError(f"{cause}: {reason}.", "Use --kv-type f16.")
    return LocalspecError(f"{cause}: {reason}.", "Choose another model.")


def _shortlisting(
    sequences: int, editor: GraphEditor | None, *, ranks: bool
) -> ctypes.Array[llama_cpp.llama_sampler_seq_config]:
    """With such a sampler, llama.cpp scores a sequence's subset, or ranks its logits, or both."""
    samplers = (llama_cpp.llama_sampler_seq_config * sequences)()
    for sequence, each in enumerate(samplers):
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        if editor:
            llama_cpp.llama_sampler_chain_add(chain, editor.sampler(sequence))
        if ranks:
            llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(SHORTLIST))
        each.seq_id, each.sampler = sequence, ctypes.cast(chain, ctypes.c_void_p)
    return samplers


def _free_samplers(samplers: ctypes.Array[llama_cpp.llama_sampler_seq_config]) -> None:
    for each in samplers:
        llama_cpp.llama_sampler_free(ctypes.cast(each.sampler, llama_cpp.llama_sampler_p_ctypes))
