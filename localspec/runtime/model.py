"""Weights loaded in llama.cpp."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import llama_cpp

from localspec.errors import LocalspecError
from localspec.reporting import Advance
from localspec.runtime import native
from localspec.runtime.interrupts import deferred_interrupt
from localspec.runtime.vocabulary import Vocabulary


class Model:
    def __init__(self, shards: Sequence[Path], *, gpu_layers: int, advance: Advance) -> None:
        """Load a GGUF file or its shards. Negative `gpu_layers` offloads every layer."""
        native.start()
        self.handle = _load(shards, gpu_layers, advance)
        vocabulary = llama_cpp.llama_model_get_vocab(self.handle)
        assert vocabulary is not None
        self.vocabulary = Vocabulary(vocabulary)
        self.on_gpu = gpu_layers != 0 and bool(native.gpus())
        # Recurrent state is overwritten token by token, so a rejected draft cannot be undone.
        self.can_rewind = not (
            llama_cpp.llama_model_is_recurrent(self.handle)
            or llama_cpp.llama_model_is_hybrid(self.handle)
        )
        if llama_cpp.llama_model_has_encoder(self.handle) or llama_cpp.llama_model_is_diffusion(
            self.handle
        ):
            self.close()
            raise LocalspecError(
                f"{shards[0]} is an encoder or diffusion model, which does not write token by "
                "token.",
                "Choose a chat model.",
            )

    def close(self) -> None:
        """Call once, after closing the model's contexts."""
        llama_cpp.llama_model_free(self.handle)


def _load(shards: Sequence[Path], gpu_layers: int, advance: Advance) -> llama_cpp.llama_model_p:
    paths = (ctypes.c_char_p * len(shards))(*map(os.fsencode, shards))
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = gpu_layers
    native.take_error()
    with deferred_interrupt() as interrupted:

        def on_progress(done: float, _user_data: object) -> bool:
            advance(done)
            return not interrupted.is_set()

        params.progress_callback = llama_cpp.llama_progress_callback(on_progress)
        handle = llama_cpp.llama_model_load_from_splits(paths, len(shards), params)
    if interrupted.is_set():
        if handle:
            llama_cpp.llama_model_free(handle)
        raise KeyboardInterrupt
    if not handle:
        reason = native.take_error()
        raise LocalspecError(
            f"llama.cpp cannot load {shards[0]}: {reason}.",
            "Choose a smaller quant, or lower --gpu-layers."
            if "alloc" in reason
            else "The file is damaged or newer than this llama.cpp: fetch it again, or choose "
            "another model.",
        )
    return llama_cpp.llama_model_p(handle)
