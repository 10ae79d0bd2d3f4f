"""A copy of the part of a cache that cannot be cut back: recurrent state and sliding windows."""

import ctypes

import llama_cpp


class Checkpoint:
    """A context can have only one that is `on_device`, which spares the trip through RAM."""

    def __init__(self, *, on_device: bool) -> None:
        self._flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        self._flags |= llama_cpp.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE * on_device
        self._data = (ctypes.c_uint8 * 0)()
        self.length = 0
        """Of the text that it holds. 0 if it holds none."""

    def save(self, context: llama_cpp.llama_context_p, length: int) -> None:
        if length in (0, self.length):
            return
        self.length = 0
        size = llama_cpp.llama_state_seq_get_size_ext(context, 0, self._flags)
        if size != len(self._data):
            del self._data  # The plan has room for only one.
            self._data = (ctypes.c_uint8 * size)()
        if llama_cpp.llama_state_seq_get_data_ext(context, self._data, size, 0, self._flags):
            self.length = length

    def restore(self, context: llama_cpp.llama_context_p) -> bool:
        """The rest of the cache still has to be cut to `length`."""
        data, flags = self._data, self._flags
        return self.length > 0 and bool(
            llama_cpp.llama_state_seq_set_data_ext(context, data, len(data), 0, flags)
        )

    def forget_beyond(self, length: int) -> None:
        if self.length > length:
            self.length = 0
