"""A llama.cpp context that gives one vector for each text."""

from collections.abc import Sequence

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from localspec.runtime.base_context import BaseContext
from localspec.runtime.batches.batch import Batch
from localspec.runtime.batches.part import Part
from localspec.runtime.layout import Layout
from localspec.runtime.library import native
from localspec.runtime.model import Model


class Embedder(BaseContext):
    def __init__(self, model: Model, layout: Layout, threads: int) -> None:
        super().__init__(model, layout, threads)
        self.width = int(llama_cpp.llama_model_n_embd_out(model.handle))
        self.vocabulary = model.vocabulary
        self._batch = Batch(layout.batch, 0)

    def embed(self, texts: Sequence[Sequence[int]]) -> list[NDArray[np.float32]]:
        """Return the vectors of as many of the first texts as fit one batch."""
        self._batch.clear()
        count = rows = 0
        for tokens in texts[: self.layout.sequences]:
            if not tokens or (rows := rows + len(tokens)) > self.layout.batch:
                break
            self._batch.add(Part(tokens, len(tokens), ()), 0, 0, count, {})
            count += 1
        if not count:  # llama.cpp would abort.
            raise ValueError(f"cannot embed {rows} tokens")
        if self.memory:
            llama_cpp.llama_memory_clear(self.memory, False)
        native.check(llama_cpp.llama_decode(self.handle, self._batch.native))
        vectors = (llama_cpp.llama_get_embeddings_seq(self.handle, each) for each in range(count))
        return [np.ctypeslib.as_array(each, (self.width,)).copy() for each in vectors]

    def close(self) -> None:
        self._batch.close()
        super().close()
