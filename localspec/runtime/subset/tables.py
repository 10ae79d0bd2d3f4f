"""Copies of the rows of an output layer that are in the subsets, on that layer's own device."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from localspec.errors import AllocationError
from localspec.runtime.library import devices
from localspec.runtime.library.tensors import ArenaParameters, GgmlTensor, ggml
from localspec.runtime.subset.choice import Ids

_WEIGHTS = 1  # ggml runs a product on the device of a buffer with this usage.
# These types of buffer interleave the rows of each strip, and only take a whole tensor at a time.
_PACKING, _STRIP = (b"CPU_LOCALSPEC", b"CPU_REPACK"), 16
_ROWS_AT_ONCE = 64 * _STRIP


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
        own = ggml("backend_buffer_get_type")(layer.buffer)
        self._packs, plain = ggml("backend_buft_name")(own) in _PACKING, _plain_type(own)
        with ExitStack() as stack:
            self._file = stack.enter_context(stored.path.open("rb", buffering=0))
            shapes = [(layer.ne[0], rows) for rows in (len(base), *[page] * slots)]
            place = own if self._packs else plain
            self.base, *self.pages = _allocate(stack, place, layer.type, shapes)
            shapes = [(len(base) + page, 1)] * slots
            self.ids = _allocate(stack, plain, llama_cpp.GGML_TYPE_I32, shapes)
            self._copy_rows(self.base, 0, base)
            for each in self.ids:
                _write(each, 0, base)
            self.push(stack.pop_all())

    def hold(self, slot: int, page: Ids) -> None:
        """Copy only the strips that differ from those of the slot's last page."""
        held = self._held[slot]
        differs = (held != page).reshape(-1, _STRIP).any(axis=1)
        for first, count in _runs(np.flatnonzero(differs)):
            places = slice(first * _STRIP, (first + count) * _STRIP)
            held[places] = -1  # in case Ctrl-C comes halfway
            self._copy_rows(self.pages[slot], places.start, page[places])
            _write(self.ids[slot], (self._base_rows + places.start) * page.itemsize, page[places])
            held[places] = page[places]

    def _copy_rows(self, table: Any, place: int, ids: Ids) -> None:
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            rows = self._read(ids[start : start + _ROWS_AT_ONCE])
            offset = (place + start) * self._row_bytes
            if self._packs:  # These strips pose as a whole tensor.
                part = GgmlTensor.from_buffer_copy(table.contents)
                part.data, part.ne[1] = part.data + offset, len(rows)
                part.nb[2] = part.nb[3] = rows.nbytes
                _write(part, 0, rows)
                table.contents.extra = part.extra  # This tells how they were packed.
            else:
                _write(table, offset, rows)

    def _read(self, ids: Ids) -> NDArray[np.uint8]:
        rows, done = np.zeros((len(ids), self._row_bytes), np.uint8), 0
        for first, count in _runs(ids):
            self._file.seek(self._offset + first * self._row_bytes)
            self._file.readinto(rows[done : done + count].data)
            done += count
        return rows


def _allocate(stack: ExitStack, place: int, kind: int, shapes: list[tuple[int, int]]) -> list[Any]:
    arena = ggml("init")(ArenaParameters(len(shapes) * ggml("tensor_overhead")(), None, True))
    stack.callback(ggml("free"), arena)
    tensors = [ggml("new_tensor_2d")(arena, kind, *shape) for shape in shapes]
    if not (buffer := ggml("backend_alloc_ctx_tensors_from_buft")(arena, place)):
        raise AllocationError("The head's subset of the output layer does not fit in memory.")
    stack.callback(ggml("backend_buffer_free"), buffer)
    ggml("backend_buffer_set_usage")(buffer, _WEIGHTS)
    return tensors


def _plain_type(buffer_type: int) -> int:
    """Return the usual type of buffer on the same device. A GPU's pinned RAM is the CPU's."""
    device = ggml("backend_buft_get_device")(buffer_type)
    if not device or ggml("backend_buft_is_host")(buffer_type):
        return devices.cpu_buffer_type()
    return int(ggml("backend_dev_buffer_type")(device))


def _write(tensor: Any, offset: int, values: NDArray[Any]) -> None:
    ggml("backend_tensor_set")(tensor, values.ctypes.data, offset, values.nbytes)


def _runs(numbers: NDArray[Any]) -> list[tuple[int, int]]:
    """Return the first number and the length of each run of consecutive ones."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    counts = np.diff(starts, append=len(numbers))
    return list(zip(numbers[starts].tolist(), counts.tolist(), strict=True))
