"""One sequence's cache in llama.cpp."""

from collections.abc import Sequence

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from localspec.errors import AllocationError, CacheTypeError, LocalspecError
from localspec.runtime import native
from localspec.runtime.interrupts import deferred_interrupt
from localspec.runtime.layout import Layout
from localspec.runtime.model import Model

_KV_TYPES = {
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8_0": llama_cpp.GGML_TYPE_Q8_0,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}


def make_context(model: Model, layout: Layout, threads: int) -> llama_cpp.llama_context_p:
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = layout.capacity
    params.n_batch = params.n_ubatch = layout.batch
    params.n_outputs_max = layout.outputs
    params.n_seq_max, params.kv_unified = layout.sequences, layout.shared_cache
    params.n_rs_seq = layout.snapshots
    params.n_threads = params.n_threads_batch = threads
    params.type_k = params.type_v = _KV_TYPES[layout.kv_type]
    params.offload_kqv = params.op_offload = model.on_gpu
    params.swa_full = False  # Sliding-window layers keep their window and one batch.
    if not layout.flash_attention:
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    native.take_error()
    if handle := llama_cpp.llama_init_from_model(model.handle, params):
        return llama_cpp.llama_context_p(handle)
    reason = native.take_error()
    cause = f"llama.cpp cannot make a context of {layout.capacity:,} tokens for {model.name}"
    if native.means_out_of_memory(reason):
        raise AllocationError(f"{cause}: {reason}.")
    if layout.kv_type != "f16":
        raise CacheTypeError(f"{cause}: {reason}.", "Use --kv-type f16.")
    raise LocalspecError(f"{cause}: {reason}.", "Choose another model.")


class Context:
    """Invariant: position i of the cache holds `tokens[i]`, unless it has left a sliding window."""

    def __init__(
        self, model: Model, *, capacity: int, max_outputs: int, kv_type: str, threads: int
    ) -> None:
        layout = Layout.choose(capacity, kv_type, max_outputs, on_gpu=model.on_gpu)
        self.capacity, self.max_batch, self.max_outputs = capacity, layout.batch, layout.outputs
        self.vocabulary_size = model.vocabulary.size
        self.tokens: list[int] = []
        self._window = model.window

        with deferred_interrupt() as interrupted:
            handle = make_context(model, layout, threads)
        self._handle = handle
        memory = llama_cpp.llama_get_memory(handle)
        assert memory is not None, "models without a cache are refused before this point"
        self._memory = memory
        self._allocate_batch()
        if interrupted.is_set():
            self.close()
            raise KeyboardInterrupt

    def _allocate_batch(self) -> None:
        self._batch = batch = llama_cpp.llama_batch_init(self.max_batch, 0, 1)
        for row in range(self.max_batch):
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = 0
        self._ids, self._positions, self._wanted = (
            np.ctypeslib.as_array(field, (self.max_batch,))
            for field in (batch.token, batch.pos, batch.logits)
        )

    def decode(self, tokens: Sequence[int], outputs: int) -> NDArray[np.float32]:
        """Append `tokens`; return the last `outputs` rows of logits, [outputs, vocabulary].

        The rows are a view of llama.cpp's buffer, which the next call overwrites.
        """
        start, count = len(self.tokens), len(tokens)
        # Beyond either limit llama.cpp aborts the process.
        if not 0 < count <= self.max_batch or not 0 <= outputs <= min(count, self.max_outputs):
            raise ValueError(f"cannot decode {count} tokens with {outputs} outputs")
        if start + count > self.capacity:
            raise ValueError(f"{start} + {count} tokens exceed a context of {self.capacity}")
        self._batch.n_tokens = count
        self._ids[:count] = tokens
        self._positions[:count] = np.arange(start, start + count)
        self._wanted[: count - outputs] = 0
        self._wanted[count - outputs : count] = 1
        if status := llama_cpp.llama_decode(self._handle, self._batch):
            raise LocalspecError(
                f"llama.cpp failed to evaluate a batch (status {status}): {native.take_error()}.",
                "If memory is short, lower --ctx or --gpu-layers.",
            )
        self.tokens.extend(tokens)
        # Both branches wait for the GPU, so that timing this call times the work.
        if outputs == 0:
            llama_cpp.llama_synchronize(self._handle)
            return np.empty((0, self.vocabulary_size), np.float32)
        logits = llama_cpp.llama_get_logits(self._handle)
        return np.ctypeslib.as_array(logits, (outputs, self.vocabulary_size))

    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens.

        None are kept if recurrent state would have to be cut, or a sliding window would have to
        move back by more than a batch.
        """
        del self.tokens[length:]
        was_cut = llama_cpp.llama_memory_seq_rm(self._memory, 0, len(self.tokens), -1)
        if not was_cut or self._has_lost_window():
            self.tokens.clear()
            llama_cpp.llama_memory_clear(self._memory, True)

    def _has_lost_window(self) -> bool:
        if not self._window or not self.tokens:
            return False
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, 0)  # -1 if none is left
        return not 0 <= oldest <= max(0, len(self.tokens) - self._window + 1)

    def close(self) -> None:
        """Call once."""
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)
