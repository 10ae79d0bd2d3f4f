"""Making a llama.cpp context and cutting its cache, for targets, drafts and heads alike."""

import ctypes

import llama_cpp

from localspec.errors import AllocationError, CacheTypeError, LocalspecError
from localspec.runtime.layout import SHORTLIST, Layout, Wiring
from localspec.runtime.library import native
from localspec.runtime.model import Model

_KV_TYPES = {
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8_0": llama_cpp.GGML_TYPE_Q8_0,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}
_samplers: dict[llama_cpp.llama_context_p, ctypes.Array[llama_cpp.llama_sampler_seq_config]] = {}


def has_shortlists(model: Model, layout: Layout) -> bool:
    return model.on_gpu and layout.shortlists > 0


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
        params.moe_cache_cpu_share = layout.expert_cpu_share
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
    samplers = _shortlisting(layout.sequences if has_shortlists(model, layout) else 0)
    if samplers:
        params.samplers, params.n_samplers = samplers, len(samplers)
        params.n_outputs_max_per_seq = layout.shortlists
    native.take_error()
    if handle := llama_cpp.llama_init_from_model(model.handle, params):
        context = llama_cpp.llama_context_p(handle)
        _samplers[context] = samplers
        if not (layout.pooling or llama_cpp.llama_get_memory(context)):
            free_context(context)
            raise LocalspecError(
                f"{model.name} keeps no cache, so it does not write token by token.",
                "Choose a chat model.",
            )
        if head:
            llama_cpp.llama_set_embeddings_nextn(context, True, not wiring.states_for_all_rows)
            llama_cpp.llama_set_causal_attn(context, wiring.causal)
        return context
    _free_samplers(samplers)
    reason = native.take_error()
    cause = f"llama.cpp cannot make a context of {layout.cells:,} tokens for {model.name}"
    if native.means_out_of_memory(reason):
        raise AllocationError(f"{cause}: {reason}.")
    if layout.kv_type != "f16":
        raise CacheTypeError(f"{cause}: {reason}.", "Use --kv-type f16.")
    raise LocalspecError(f"{cause}: {reason}.", "Choose another model.")


def free_context(context: llama_cpp.llama_context_p) -> None:
    llama_cpp.llama_free(context)
    _free_samplers(_samplers.pop(context))


def _shortlisting(sequences: int) -> ctypes.Array[llama_cpp.llama_sampler_seq_config]:
    """With such a sampler, llama.cpp ranks a sequence's logits on the device."""
    samplers = (llama_cpp.llama_sampler_seq_config * sequences)()
    for sequence, each in enumerate(samplers):
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(SHORTLIST))
        each.seq_id, each.sampler = sequence, ctypes.cast(chain, ctypes.c_void_p)
    return samplers


def _free_samplers(samplers: ctypes.Array[llama_cpp.llama_sampler_seq_config]) -> None:
    for each in samplers:
        llama_cpp.llama_sampler_free(ctypes.cast(each.sampler, llama_cpp.llama_sampler_p_ctypes))


def cut(memory: llama_cpp.llama_memory_t, sequence: int, length: int, model: Model) -> bool:
    """Return False if what is left cannot go on from `length`."""
    if not llama_cpp.llama_memory_seq_rm(memory, sequence, length, -1):
        return False
    # Recurrent state is never cut further back than the last batch, which a window survives.
    if not model.window or model.has_state or not length:
        return True
    oldest: int = llama_cpp.llama_memory_seq_pos_min(memory, sequence)  # -1 if none is left
    return 0 <= oldest <= max(0, length - model.window + 1)
