"""Copies of a sequence's cache: all of it, or a checkpoint of what cannot be cut back."""

import ctypes
import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import llama_cpp
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
_NOTHING: Bytes = np.empty(0, np.uint8)


class Checkpoint:
    """A sequence can have only one that is `on_device`, which spares the trip through RAM."""

    def __init__(self, length: int = 0, data: Bytes = _NOTHING, *, on_device: bool = False) -> None:
        self._flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        if on_device:
            self._flags |= llama_cpp.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE
        self.length, self.data = length, data

    def save(self, context: llama_cpp.llama_context_p, sequence: int, length: int) -> None:
        if length in (0, self.length):
            return
        self.length, flags = 0, self._flags
        size = llama_cpp.llama_state_seq_get_size_ext(context, sequence, flags)
        self.data = _NOTHING  # The plan has no room for the old beside the new.
        self.data = np.empty(size, np.uint8)
        if llama_cpp.llama_state_seq_get_data_ext(context, *_span(self.data), sequence, flags):
            self.length = length

    def restore(self, context: llama_cpp.llama_context_p, sequence: int) -> bool:
        """The rest of the cache still has to be cut to `length`."""
        return self.length > 0 and bool(
            llama_cpp.llama_state_seq_set_data_ext(
                context, *_span(self.data), sequence, self._flags
            )
        )

    def forget_beyond(self, length: int) -> None:
        if self.length > length:
            self.length = 0


class PromptCheckpoints:
    """These checkpoints lie within one prompt, the shortest first."""

    def __init__(self, limit: int, saved: Sequence[Checkpoint] = ()) -> None:
        self._limit, self._saved = limit, list(saved)[-limit:]

    def __iter__(self) -> Iterator[Checkpoint]:
        return iter(self._saved)

    @property
    def size(self) -> int:
        return sum(len(checkpoint.data) for checkpoint in self._saved)

    def within(self, length: int) -> Checkpoint:
        """Return the last that lies within so many tokens, or else an empty one."""
        fitting = [each for each in self._saved if each.length <= length]
        return fitting[-1] if fitting else Checkpoint()

    def save(
        self,
        context: llama_cpp.llama_context_p,
        sequence: int,
        length: int,
        boundaries: Sequence[int],
    ) -> None:
        """Keep beside it those that serve the boundaries, and then the latest others."""
        if self.within(length).length == length:
            return
        wanted = [self.within(at).length for at in boundaries if at < length]
        wanted += [checkpoint.length for checkpoint in reversed(self._saved)]
        kept = list(dict.fromkeys(filter(None, wanted)))[: self._limit - 1]
        self._saved = [each for each in self._saved if each.length in kept]
        checkpoint = Checkpoint()
        checkpoint.save(context, sequence, length)
        if checkpoint.length:
            self._saved.append(checkpoint)

    def forget_beyond(self, length: int) -> None:
        self._saved = [each for each in self._saved if each.length <= length]


def copy_size(context: llama_cpp.llama_context_p, sequence: int) -> int:
    return int(llama_cpp.llama_state_seq_get_size(context, sequence))


class CacheCopy(NamedTuple):
    data: Bytes

    @classmethod
    def of(cls, context: llama_cpp.llama_context_p, sequence: int) -> Self:
        # Pages of its own go back to the system. Copies of every size would fragment the heap.
        pages = mmap.mmap(-1, copy_size(context, sequence), access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # Small pages take longer to get than to fill.
            pages.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(pages, np.uint8)
        llama_cpp.llama_state_seq_get_data(context, *_span(data), sequence)
        return cls(data)

    def restore(self, context: llama_cpp.llama_context_p, sequence: int) -> bool:
        return bool(llama_cpp.llama_state_seq_set_data(context, *_span(self.data), sequence))


def _span(data: Bytes) -> tuple[Any, int]:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)), len(data)
