"""The rows of one call of llama.cpp."""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from localspec.runtime.batches.part import Part
from localspec.runtime.batches.tree import Tree


class Batch:
    def __init__(self, size: int, max_branches: int) -> None:
        self.native = batch = llama_cpp.llama_batch_init(size, 0, 1 + max_branches)
        self._ids, self._positions, self._wanted, self._sequence_counts = (
            np.ctypeslib.as_array(field, (size,))
            for field in (batch.token, batch.pos, batch.logits, batch.n_seq_id)
        )
        self._sequences = [batch.seq_id[row] for row in range(size)]

    def clear(self) -> None:
        self.native.n_tokens = 0

    def add(self, part: Part, tree: Tree, position: int, sequences: Sequence[int]) -> None:
        """The part's first token has this `position`.

        Each path of its tree has one of `sequences`, and all of those hold the stem.
        """
        first, stem = self.native.n_tokens, part.stem
        self.native.n_tokens = end = first + part.rows
        self._ids[first:end] = part.tokens
        root = position + stem - 1
        self._positions[first:end] = [*range(position, root), *(root + at for at in tree.depths)]
        self._wanted[first:end] = 0
        self._wanted[end - part.outputs : end] = 1
        holders = [list[int]() for _ in part.parents]
        for sequence, path in zip(sequences, tree.paths, strict=False):
            for row in path:  # A row attends to the cells of its first sequence.
                holders[row - 1].append(sequence)
        for row, own in enumerate([*[sequences] * stem, *holders], first):
            self._sequence_counts[row] = len(own)
            for place, sequence in enumerate(own):
                self._sequences[row][place] = sequence

    def close(self) -> None:
        llama_cpp.llama_batch_free(self.native)
