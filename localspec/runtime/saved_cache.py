"""A copy in RAM of one sequence's cache."""

import ctypes
import mmap

import llama_cpp


def copy_size(context: llama_cpp.llama_context_p, sequence: int) -> int:
    return int(llama_cpp.llama_state_seq_get_size(context, sequence))


class Copy:
    def __init__(self, context: llama_cpp.llama_context_p, sequence: int) -> None:
        self.size = copy_size(context, sequence)
        # Pages of its own go back to the system. Copies of every size would fragment the heap.
        self._pages = mmap.mmap(-1, self.size)
        self._data = (ctypes.c_uint8 * self.size).from_buffer(self._pages)
        llama_cpp.llama_state_seq_get_data(context, self._data, self.size, sequence)

    def restore(self, context: llama_cpp.llama_context_p, sequence: int) -> bool:
        return bool(llama_cpp.llama_state_seq_set_data(context, self._data, self.size, sequence))
