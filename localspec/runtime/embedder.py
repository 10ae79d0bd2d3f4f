"""A llama.cpp context that gives one vector for each text."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from localspec.runtime.base_context import BaseContext
from localspec.runtime.batches.batch import Batch
from localspec.runtime.batches.part import Part
from localspec.runtime.batches.tree import Tree
from localspec.runtime.layout import Layout
from localspec.runtime.library import native
from localspec.runtime.model import Model

InputRows = Callable[[Sequence[Sequence[int]]], NDArray[np.float32]]
"""This gives a row for each token of some texts, in place of the model's own embeddings."""


class Embedder(BaseContext):
    """A reranker's vector holds the scores of its labels."""

    def __init__(self, model: Model, layout: Layout, threads: int) -> None:
        super().__init__(model, layout, threads)
        ranks = layout.pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK
        width_of = llama_cpp.llama_model_n_cls_out if ranks else llama_cpp.llama_model_n_embd_out
        self.width = int(width_of(model.handle))
        self.input_rows: InputRows | None = None
        self.vocabulary = model.vocabulary
        self._batch = Batch(layout.batch, 0)

    def embed(self, texts: Sequence[Sequence[int]]) -> list[NDArray[np.float32]]:
        """Return the vectors of as many of the first texts as fit one batch."""
        self._batch.clear()
        count = rows = 0
        for tokens in texts[: self.layout.sequences]:
            if not tokens or (rows := rows + len(tokens)) > self.layout.batch:
                break
            self._batch.add(Part(tokens, len(tokens)), Tree(), 0, [count])
            count += 1
        if not count:  # llama.cpp would abort.
            raise ValueError(f"cannot embed {rows} tokens")
        if self.memory:
            llama_cpp.llama_memory_clear(self.memory, False)
        batch: Any = llama_cpp.llama_batch.from_buffer_copy(self._batch.native)
        if self.input_rows:
            inputs = np.ascontiguousarray(self.input_rows(texts[:count]), np.float32)
            batch.token, batch.embd = None, inputs.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        native.check(llama_cpp.llama_decode(self.handle, batch))
        vectors = (llama_cpp.llama_get_embeddings_seq(self.handle, each) for each in range(count))
        return [np.ctypeslib.as_array(each, (self.width,)).copy() for each in vectors]

    def close(self) -> None:
        self._batch.close()
        super().close()
