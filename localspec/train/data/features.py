"""What the target wrote, with its hidden states and its odds, in a folder on disk.

`rows` holds a fixed-size record for each token, and `index` a line of JSON for each reply. A line
follows its rows, so whatever a crash cuts off is a reply that can be written again.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from localspec.models.convert.eagle_config import EAGLE_TAPS
from localspec.reporting import Reporter
from localspec.runtime.interrupts import deferred_interrupt
from localspec.store.files import open_private, private_folder, replacing
from localspec.train.data.split import source_of

LIKELIEST = 16  # tokens of the target's distribution that are kept for each position
SHARED_ROWS = 32  # Prompts that begin alike share their rows, so many at a time.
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

    @property
    def end(self) -> int:
        return max(map(sum, self.spans))


def stored_samples(folder: Path) -> list[Sample]:
    """Read the index as far as it is whole."""
    samples = []
    with suppress(FileNotFoundError, msgspec.DecodeError), (folder / "index").open("rb") as lines:
        for line in takewhile(lambda line: line.endswith(b"\n"), lines):
            samples.append(msgspec.json.decode(line, type=Sample))
    return list(takewhile(lambda sample: sample.spans, samples))


def write_index(folder: Path, samples: Sequence[Sample]) -> None:
    with replacing(folder / "index", private=True) as scratch:
        scratch.write_bytes(b"".join(map(_line, samples)))


def erase_features(folder: Path) -> None:
    for name in ("index", "rows"):
        (folder / name).unlink(missing_ok=True)


def has_both_parts(samples: Sequence[Sample]) -> bool:
    return len({sample.held_out for sample in samples}) == 2


def rows_used(samples: Sequence[Sample]) -> int:
    return int(_in_use(samples).sum())


def seconds_taken(samples: Sequence[Sample], among: Sequence[Sample]) -> float:
    """Replies are written together, so some are charged by their share of the rows."""
    return among[-1].seconds * rows_used(samples) / rows_used(among) if samples else 0.0


def _in_use(samples: Sequence[Sample]) -> NDArray[np.bool_]:
    in_use = np.zeros(max((sample.end for sample in samples), default=0), bool)
    for start, count in (span for sample in samples for span in sample.spans):
        in_use[start : start + count] = True
    return in_use


def _line(sample: Sample) -> bytes:
    return msgspec.json.encode(sample) + b"\n"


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

    @property
    def learned_sources(self) -> set[int]:
        return {source_of(sample.job) for sample in self.part(held_out=False)}

    def part(self, *, held_out: bool) -> list[Sample]:
        return [sample for sample in self.samples if sample.held_out == held_out]

    def add(self, rows: Rows, first: int, job: int, seconds: float, *, held_out: bool) -> None:
        spans, new_blocks, known = list[tuple[int, int]](), dict[bytes, int](), 0
        text = hashlib.sha256()
        for start in range(0, first - SHARED_ROWS + 1, SHARED_ROWS):
            text.update(rows["token"][start : start + SHARED_ROWS].tobytes())
            if start == known and (place := self._blocks.get(text.digest())) is not None:
                is_next = spans and sum(spans[-1]) == place
                begin, count = spans.pop() if is_next else (place, 0)
                spans.append((begin, count + SHARED_ROWS))
                known += SHARED_ROWS
            else:
                new_blocks[text.digest()] = self._length + start - known
        sample = Sample(job, held_out, first, [*spans, (self._length, len(rows) - known)], seconds)
        with self._rows.open("ab") as file:
            file.write(rows[known:].tobytes())
        with self._index.open("ab") as file:
            file.write(_line(sample))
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

    def keep_only(self, samples: Sequence[Sample], reporter: Reporter) -> None:
        """Close the gaps in place, since the disk may have no room for a copy."""
        wanted = {sample.end for sample in samples}
        kept = [sample for sample in self.samples if sample.end in wanted]
        if len(kept) == len(self.samples):
            return
        in_use, size = _in_use(kept), self.row_type.itemsize
        places: NDArray[np.int64] = np.cumsum(in_use) - in_use  # where each row that stays will lie
        seconds = seconds_taken(kept, self.samples) / max(1, in_use.sum())  # of a row
        moved = [
            sample._replace(
                spans=[(int(places[start]), count) for start, count in sample.spans],
                seconds=float(seconds * (places[sample.end - 1] + 1)),
            )
            for sample in kept
        ]
        unmoved = sum(places[sample.end - 1] == sample.end - 1 for sample in kept)
        write_index(self._index.parent, moved[:unmoved])
        done = kept[unmoved - 1].end if unmoved else 0
        with (
            reporter.task("Dropping replies") as advance,
            deferred_interrupt() as interrupted,
            self._rows.open("rb+") as file,
            self._index.open("ab") as index,
        ):
            for old, new in zip(kept[unmoved:], moved[unmoved:], strict=True):
                edges = done + np.flatnonzero(np.diff(in_use[done : old.end], prepend=0, append=0))
                for start, end in edges.reshape(-1, 2).tolist():
                    file.seek(start * size)
                    rows = file.read((end - start) * size)
                    file.seek(int(places[start]) * size)
                    file.write(rows)
                file.flush()
                index.write(_line(new))
                advance((done := old.end) / len(in_use))
        self._blocks.clear()
        self._recover()
        if interrupted.is_set():
            raise KeyboardInterrupt

    def _recover(self) -> None:
        for path in (self._rows, self._index):
            open_private(path, "a").close()
        stored = self._rows.stat().st_size // self.row_type.itemsize
        listed = stored_samples(self._index.parent)
        self.samples = list(takewhile(lambda sample: sample.end <= stored, listed))
        self._length = self.samples[-1].end if self.samples else 0
        os.truncate(self._rows, self.size)
        write_index(self._index.parent, self.samples)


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
