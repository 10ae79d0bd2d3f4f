"""Copies of a sequence's cache: all of it, or a checkpoint of what cannot be cut back."""

import ctypes
import mmap
from collections.abc import Sequence

import llama_cpp


class Checkpoint:
    """A sequence can have only one that is `on_device`, which spares the trip through RAM."""

    def __init__(self, *, on_device: bool) -> None:
        self._flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        if on_device:
            self._flags |= llama_cpp.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE
        self._data = (ctypes.c_uint8 * 0)()
        self.length = 0

    @property
    def size(self) -> int:
        return len(self._data)

    def save(self, context: llama_cpp.llama_context_p, sequence: int, length: int) -> None:
        if length in (0, self.length):
            return
        self.length, flags = 0, self._flags
        size = llama_cpp.llama_state_seq_get_size_ext(context, sequence, flags)
        self._data = (ctypes.c_uint8 * 0)()  # The plan has no room for the old beside the new.
        self._data = (ctypes.c_uint8 * size)()
        if llama_cpp.llama_state_seq_get_data_ext(context, self._data, size, sequence, flags):
            self.length = length

    def restore(self, context: llama_cpp.llama_context_p, sequence: int) -> bool:
        """The rest of the cache still has to be cut to `length`."""
        data, flags = self._data, self._flags
        return self.length > 0 and bool(
            llama_cpp.llama_state_seq_set_data_ext(context, data, len(data), sequence, flags)
        )

    def forget_beyond(self, length: int) -> None:
        if self.length > length:
            self.length = 0


class PromptCheckpoints:
    """These checkpoints lie within one prompt, the shortest first. A copy shares their bytes."""

    def __init__(self, limit: int, saved: Sequence[Checkpoint] = ()) -> None:
        self._limit, self._saved = limit, list(saved)

    @property
    def size(self) -> int:
        return sum(checkpoint.size for checkpoint in self._saved)

    def copy(self) -> "PromptCheckpoints":
        return PromptCheckpoints(self._limit, self._saved)

    def within(self, length: int) -> Checkpoint:
        """Return the last that lies within so many tokens, or else an empty one."""
        fitting = [each for each in self._saved if each.length <= length]
        return fitting[-1] if fitting else Checkpoint(on_device=False)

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
        checkpoint = Checkpoint(on_device=False)
        checkpoint.save(context, sequence, length)
        if checkpoint.length:
            self._saved.append(checkpoint)

    def forget_beyond(self, length: int) -> None:
        self._saved = [each for each in self._saved if each.length <= length]


def copy_size(context: llama_cpp.llama_context_p, sequence: int) -> int:
    return int(llama_cpp.llama_state_seq_get_size(context, sequence))


class CacheCopy:
    def __init__(self, context: llama_cpp.llama_context_p, sequence: int) -> None:
        self.size = copy_size(context, sequence)
        # Pages of its own go back to the system. Copies of every size would fragment the heap.
        self._pages = mmap.mmap(-1, self.size)
        self._data = (ctypes.c_uint8 * self.size).from_buffer(self._pages)
        llama_cpp.llama_state_seq_get_data(context, self._data, self.size, sequence)

    def restore(self, context: llama_cpp.llama_context_p, sequence: int) -> bool:
        return bool(llama_cpp.llama_state_seq_set_data(context, self._data, self.size, sequence))
