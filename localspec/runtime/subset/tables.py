"""Copies of the rows of an output layer that are in the subsets, on that layer's own device."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from localspec.errors import AllocationError
from localspec.runtime.library import devices
from localspec.runtime.library.tensors import ArenaParameters, GgmlTensor, ggml
from localspec.runtime.subset.choice import Ids

_WEIGHTS = 1  # ggml runs a product on the device of a buffer with this usage.
_ROWS_AT_ONCE = 1024


class StoredLayer(NamedTuple):
    """Rows come from the file, since a back end may have rearranged those that it holds."""

    path: Path
    offset: int


class Tables(ExitStack):
    """There is one tensor for the base. Each slot has one for its page, and one for all its ids."""

    def __init__(
        self, layer: GgmlTensor, stored: StoredLayer, base: Ids, page: int, slots: int
    ) -> None:
        super().__init__()
        self._row_bytes, self._offset, self._base_rows = layer.nb[1], stored.offset, len(base)
        self._held = np.full((slots, page), -1, np.int32)
        with ExitStack() as resources:
            self._file = resources.enter_context(stored.path.open("rb", buffering=0))
            size = (1 + 2 * slots) * ggml("tensor_overhead")()
            resources.callback(ggml("free"), arena := ggml("init")(ArenaParameters(size, None, 1)))
            new = ggml("new_tensor_2d")
            self.base = new(arena, layer.type, layer.ne[0], len(base))
            self.pages = [new(arena, layer.type, layer.ne[0], page) for _ in range(slots)]
            self.ids = [
                new(arena, llama_cpp.GGML_TYPE_I32, len(base) + page, 1) for _ in self.pages
            ]
            buffer = ggml("backend_alloc_ctx_tensors_from_buft")(arena, _plain_type(layer))
            if not buffer:
                raise AllocationError("The head's copy of its output layer does not fit in memory.")
            resources.callback(ggml("backend_buffer_free"), buffer)
            ggml("backend_buffer_set_usage")(buffer, _WEIGHTS)
            self._copy_rows(self.base, 0, base)
            for each in self.ids:
                _write(each, 0, base)
            self.push(resources.pop_all())

    def hold(self, slot: int, page: Ids) -> None:
        """Copy only the rows that differ from those of the slot's last page."""
        held = self._held[slot]
        for first, count in _runs(np.flatnonzero(held != page)):
            ids, held[first : first + count] = page[first : first + count], -1
            self._copy_rows(self.pages[slot], first, ids)
            _write(self.ids[slot], (self._base_rows + first) * ids.itemsize, ids)
            held[first : first + count] = ids

    def _copy_rows(self, table: Any, place: int, ids: Ids) -> None:
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            part, done = ids[start : start + _ROWS_AT_ONCE], 0
            rows = np.zeros((len(part), self._row_bytes), np.uint8)
            for first, count in _runs(part):
                self._file.seek(self._offset + first * self._row_bytes)
                self._file.readinto(rows[done : done + count].data)
                done += count
            _write(table, (place + start) * self._row_bytes, rows)


def _plain_type(layer: GgmlTensor) -> int:
    """Return a type of buffer on the layer's device in which single rows can be replaced."""
    device = ggml("backend_buft_get_device")(ggml("backend_buffer_get_type")(layer.buffer))
    if not device or ggml("backend_buffer_is_host")(layer.buffer):
        return devices.cpu_buffer_type()
    return int(ggml("backend_dev_buffer_type")(device))


def _write(tensor: Any, offset: int, values: np.ndarray) -> None:
    ggml("backend_tensor_set")(tensor, values.ctypes.data, offset, values.nbytes)


def _runs(numbers: np.ndarray) -> list[tuple[int, int]]:
    """Return the first number and the length of each run of consecutive ones."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    counts = np.diff(starts, append=len(numbers))
    return list(zip(numbers[starts].tolist(), counts.tolist(), strict=True))
