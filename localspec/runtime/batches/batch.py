"""The rows of one call of llama.cpp."""

from collections.abc import Mapping

import llama_cpp
import numpy as np

from localspec.runtime.batches.part import Part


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

    def add(
        self, part: Part, start: int, position: int, sequence: int, forks: Mapping[int, int]
    ) -> None:
        """The part's first token has the index `start` and this `position`. Its branches come last.

        `forks` gives for other sequences the index up to which they share its tokens. The branches
        go to the first of them.
        """
        tokens, _, branches = part
        first, sequences = self.native.n_tokens, self._sequences
        self.native.n_tokens = end = first + part.rows
        self._ids[first:end] = [*tokens, *(token for _, token in branches)]
        self._positions[first:end] = [
            *range(position, position + len(tokens)),
            *(position + at - start for at, _ in branches),
        ]
        self._wanted[first:end] = 0
        self._wanted[end - part.scored_rows : end] = 1
        counts = [1] * part.rows
        # A row attends to the cells of its first sequence.
        for row, own in enumerate([*[sequence] * len(tokens), *forks][: part.rows], first):
            sequences[row][0] = own
        for other, at in forks.items():
            for row in range(at - start):
                sequences[first + row][counts[row]] = other
                counts[row] += 1
        self._sequence_counts[first:end] = counts

    def close(self) -> None:
        llama_cpp.llama_batch_free(self.native)
