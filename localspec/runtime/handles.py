"""Making a llama.cpp context and cutting its cache, for targets, drafts and heads alike."""

import llama_cpp

from localspec.errors import AllocationError, CacheTypeError, LocalspecError
from localspec.runtime import native
from localspec.runtime.layout import Layout, Wiring
from localspec.runtime.model import Model

_KV_TYPES = {
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8_0": llama_cpp.GGML_TYPE_Q8_0,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}


def make_context(
    model: Model,
    layout: Layout,
    threads: int,
    head: tuple[Wiring, llama_cpp.llama_context_p] | None = None,
) -> llama_cpp.llama_context_p:
    """For a head, `head` is its wiring and its target's context."""
    params = llama_cpp.llama_context_default_params()
    if head:
        wiring, params.ctx_other = head
        if wiring.is_nextn:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
    else:
        params.moe_cache_size = model.expert_cache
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
    native.take_error()
    if handle := llama_cpp.llama_init_from_model(model.handle, params):
        context = llama_cpp.llama_context_p(handle)
        if not (layout.pooling or llama_cpp.llama_get_memory(context)):
            llama_cpp.llama_free(context)
            raise LocalspecError(
                f"{model.name} keeps no cache, so it does not write token by token.",
                "Choose a chat model.",
            )
        if head:
            llama_cpp.llama_set_embeddings_nextn(context, True, not wiring.states_for_all_rows)
            llama_cpp.llama_set_causal_attn(context, wiring.causal)
        return context
    reason = native.take_error()
    cause = f"llama.cpp cannot make a context of {layout.cells:,} tokens for {model.name}"
    if native.means_out_of_memory(reason):
        raise AllocationError(f"{cause}: {reason}.")
    if layout.kv_type != "f16":
        raise CacheTypeError(f"{cause}: {reason}.", "Use --kv-type f16.")
    raise LocalspecError(f"{cause}: {reason}.", "Choose another model.")


def cut(memory: llama_cpp.llama_memory_t, sequence: int, length: int, model: Model) -> bool:
    """Return False if what is left cannot go on from `length`."""
    if not llama_cpp.llama_memory_seq_rm(memory, sequence, length, -1):
        return False
    # Recurrent state is never cut further back than the last batch, which a window survives.
    if not model.window or model.has_state or not length:
        return True
    oldest: int = llama_cpp.llama_memory_seq_pos_min(memory, sequence)  # -1 if none is left
    return 0 <= oldest <= max(0, length - model.window + 1)
