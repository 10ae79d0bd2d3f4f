"""What the target wrote, with its hidden states and its odds, in a folder on disk.

`rows` holds a fixed-size record for each token, and `index` a line of JSON for each reply. Both
only grow, and a line follows its rows, so whatever a crash cuts off is the end of the last reply.
"""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from localspec.models.convert.eagle_config import EAGLE_TAPS
from localspec.store.files import open_private, private_folder

LIKELIEST = 16  # tokens of the target's distribution that are kept for each position
_BLOCK = 32  # Prompts that begin alike share their rows, so many at a time.
_MOST_BLOCKS = 2**16

Rows = NDArray[np.void]
_SURVEYED_REPLIES = 32


def row_type(width: int) -> np.dtype[np.void]:
    odds = [("ids", "<i4", LIKELIEST), ("odds", "<f2", LIKELIEST)]
    return np.dtype([("token", "<i4"), *odds, ("states", "<u2", width)])


def packed(states: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Round to bfloat16, because some models' states overflow a float16."""
    return ((states.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


def unpacked(states: NDArray[Any]) -> NDArray[np.float32]:
    return (states.astype(np.uint32) << 16).view(np.float32)


class Sample(NamedTuple):
    job: int
    held_out: bool
    first: int
    """This is the first row that has odds. Those before it are only context."""
    spans: list[tuple[int, int]]
    seconds: float
    """The whole cache had taken this long when the sample was stored."""

    @property
    def scored(self) -> int:
        return sum(count for _, count in self.spans) - self.first


class Features:
    def __init__(self, folder: Path, width: int) -> None:
        self.row_type = row_type(width)
        self.samples: list[Sample] = []
        self._rows, self._index = folder / "rows", folder / "index"
        self._length = 0
        self._blocks: dict[bytes, int] = {}  # from the hash of a text to its last block's start
        private_folder(folder)
        self._recover()

    @property
    def size(self) -> int:
        return self._length * self.row_type.itemsize

    @property
    def seconds(self) -> float:
        return self.samples[-1].seconds if self.samples else 0.0

    def part(self, *, held_out: bool) -> list[Sample]:
        return [sample for sample in self.samples if sample.held_out == held_out]

    def add(self, rows: Rows, first: int, job: int, seconds: float, *, held_out: bool) -> None:
        spans, new_blocks, known = list[tuple[int, int]](), dict[bytes, int](), 0
        text = hashlib.sha256()
        for start in range(0, first - _BLOCK + 1, _BLOCK):
            text.update(rows["token"][start : start + _BLOCK].tobytes())
            if start == known and (place := self._blocks.get(text.digest())) is not None:
                is_next = spans and sum(spans[-1]) == place
                begin, count = spans.pop() if is_next else (place, 0)
                spans.append((begin, count + _BLOCK))
                known += _BLOCK
            else:
                new_blocks[text.digest()] = self._length + start - known
        sample = Sample(job, held_out, first, [*spans, (self._length, len(rows) - known)], seconds)
        with self._rows.open("ab") as file:
            file.write(rows[known:].tobytes())
        with self._index.open("ab") as file:
            file.write(msgspec.json.encode(sample) + b"\n")
        self.samples.append(sample)
        self._length += len(rows) - known
        if len(self._blocks) < _MOST_BLOCKS:
            self._blocks |= new_blocks

    def read(self, sample: Sample) -> Rows:
        size = self.row_type.itemsize
        runs = [
            np.fromfile(self._rows, self.row_type, count, offset=start * size)
            for start, count in sample.spans
        ]
        return np.concatenate(runs) if len(runs) > 1 else runs[0]

    def _recover(self) -> None:
        for path in (self._rows, self._index):
            open_private(path, "a").close()
        stored, kept_bytes = self._rows.stat().st_size // self.row_type.itemsize, 0
        with self._index.open("rb") as lines:
            for line in lines:
                try:
                    sample = msgspec.json.decode(line, type=Sample)
                except msgspec.DecodeError:
                    break
                end = max(map(sum, sample.spans), default=stored + 1)
                if end > stored or not line.endswith(b"\n"):
                    break
                self.samples.append(sample)
                self._length, kept_bytes = end, kept_bytes + len(line)
        os.truncate(self._rows, self.size)
        os.truncate(self._index, kept_bytes)


def token_mass(features: Features, vocabulary: int) -> NDArray[np.float64]:
    mass = np.zeros(vocabulary)
    for sample in features.part(held_out=False):
        rows = features.read(sample)[sample.first :]
        np.add.at(mass, rows["ids"].ravel(), rows["odds"].ravel().astype(np.float64))
    return mass


def channel_scales(features: Features, *, each_tap_normalised: bool) -> NDArray[np.float32]:
    """Return what brings each tapped value to a size of 1. A few are a hundred times the others."""
    squares = []
    for sample in features.part(held_out=False)[:_SURVEYED_REPLIES]:
        states = unpacked(features.read(sample)["states"][sample.first :])
        taps = np.square(states.reshape(len(states), EAGLE_TAPS, -1), dtype=np.float64)
        if each_tap_normalised:
            taps /= taps.mean(axis=-1, keepdims=True) + 1e-12
        squares.append(taps.mean(axis=0))
    mean = np.mean(squares, axis=0)  # [tap, width]
    floor = 0.01 * np.median(mean, axis=1, keepdims=True) + 1e-12
    return np.asarray((mean + floor) ** -0.5, np.float32).ravel()
