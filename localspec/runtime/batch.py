"""The rows of one call of llama.cpp."""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from localspec.runtime.batch_part import Part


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
        self, part: Part, start: int, position: int, sequence: int, branch_sequences: Sequence[int]
    ) -> None:
        """Its first token has the index `start` and this `position`. Its branches come last."""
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
        self._sequence_counts[first:end] = 1
        for row in range(first, first + len(tokens)):
            sequences[row][0] = sequence
        # A row attends to the cells of its first sequence, so a branch joins all before it.
        for index, (at, _) in enumerate(branches):
            sequences[first + len(tokens) + index][0] = branch_sequences[index]
            for row in range(first, first + at - start):
                sequences[row][self._sequence_counts[row]] = branch_sequences[index]
                self._sequence_counts[row] += 1

    def close(self) -> None:
        llama_cpp.llama_batch_free(self.native)
