"""One model's cache in a file: a line that names the format, a header, arrays and a checksum."""

import math
import mmap
import time
import zlib
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
import numpy as np

from localspec.drafters.head_drafter import HeadCopy
from localspec.reporting import MIB, Advance
from localspec.runtime.batches.state_log import LogCopy
from localspec.runtime.context import SlotCopy
from localspec.runtime.saved_state import Bytes, CacheCopy, Checkpoint
from localspec.store.files import replacing

_FORMAT = b"localspec-cache 1\n"
_NUMBER, _BLOCK, _LONGEST_HEADER = 4, 16 * MIB, 64 * MIB  # bytes


class ModelCopy(NamedTuple):
    """This is the cache of a draft model, or of the target with its heads."""

    slot: SlotCopy
    heads: list[HeadCopy]
    seconds_a_token: float
    """Its prefill took so long."""
    rounding: str
    """This names all that the last bits of its numbers depend on."""

    @property
    def arrays(self) -> list[Bytes]:
        slot = self.slot
        return [
            slot.cache.data,
            *(checkpoint.data for checkpoint in slot.checkpoints),
            *(log.rows.reshape(-1).view(np.uint8) for log in slot.logs),
            *(head.cache.data if head.cache else np.empty(0, np.uint8) for head in self.heads),
        ]

    @property
    def size(self) -> int:
        return sum(map(len, self.arrays))


class CacheHeader(msgspec.Struct, frozen=True):
    tokens: list[int]
    checkpoints: list[int]
    reproducible_length: int
    images: list[tuple[int, int, int]]
    logs: list[tuple[int, int]]
    """Each has its first position and its width."""
    heads: list[tuple[list[int], list[int]]]
    seconds_a_token: float
    rounding: str
    sizes: list[int]
    """These are of the arrays."""


class DamagedCacheError(OSError):
    """The file is not as it was written, or is of another format."""


def file_size(copy: ModelCopy) -> int:
    return sum(map(len, _contents(copy))) + _NUMBER


def write_copy(path: Path, copy: ModelCopy, advance: Advance) -> None:
    """`advance` is called before each block."""
    checksum, size = 0, file_size(copy)
    with replacing(path, private=True) as scratch, scratch.open("wb") as file:
        for block in (block for array in _contents(copy) for block in _blocks(array)):
            advance(file.tell() / size)
            file.write(block)
            checksum = zlib.crc32(block, checksum)
        file.write(checksum.to_bytes(_NUMBER))


def read_header(path: Path) -> CacheHeader:
    with path.open("rb") as file:
        return _header(file)


def read_copy(
    path: Path,
    seconds: float = math.inf,
    advance: Advance = lambda _: None,
    clock: Callable[[], float] = time.monotonic,
) -> ModelCopy:
    """The copy is a view of the file, which the check has brought into RAM.

    A damaged cache would change the answer. A disk that proves too slow to be done within `seconds`
    raises a `TimeoutError` at once.
    """
    with path.open("rb") as file:
        header, start = _header(file), file.tell()
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    checksum, done, started = 0, 0, clock()
    for block in _blocks(data[:-_NUMBER]):
        if done and (clock() - started) * len(data) / done > seconds:
            raise TimeoutError
        checksum, done = zlib.crc32(block, checksum), done + len(block)
        advance(done / len(data))
    if checksum != int.from_bytes(data[-_NUMBER:].data):
        raise DamagedCacheError(path)
    arrays = (data[low:high] for low, high in pairwise(accumulate(header.sizes, initial=start)))
    slot = SlotCopy(
        header.tokens,
        CacheCopy(next(arrays)),
        [Checkpoint(length, next(arrays)) for length in header.checkpoints],
        [
            LogCopy(at, next(arrays).view(np.float32).reshape(-1, width))
            for at, width in header.logs
        ],
        header.reproducible_length,
        header.images,
    )
    heads = [
        HeadCopy(CacheCopy(array) if len(array) else None, *head)
        for head, array in zip(header.heads, arrays, strict=True)
    ]
    return ModelCopy(slot, heads, header.seconds_a_token, header.rounding)


def _contents(copy: ModelCopy) -> list[Bytes]:
    slot = copy.slot  # A checkpoint at its very end is quickly made again.
    earlier = [it for it in slot.checkpoints if it.length < len(slot.tokens)]
    arrays = copy._replace(slot=slot._replace(checkpoints=earlier)).arrays
    header = CacheHeader(
        slot.tokens,
        [checkpoint.length for checkpoint in earlier],
        slot.reproducible_length,
        slot.images,
        [(log.start, log.rows.shape[1]) for log in slot.logs],
        [(head.text, head.rows) for head in copy.heads],
        copy.seconds_a_token,
        copy.rounding,
        [*map(len, arrays)],
    )
    packed = msgspec.msgpack.encode(header)
    return [np.frombuffer(_FORMAT + len(packed).to_bytes(_NUMBER) + packed, np.uint8), *arrays]


def _header(file: IO[bytes]) -> CacheHeader:
    if file.read(len(_FORMAT)) != _FORMAT:
        raise DamagedCacheError(file.name)
    packed = file.read(min(int.from_bytes(file.read(_NUMBER)), _LONGEST_HEADER))
    try:
        return msgspec.msgpack.decode(packed, type=CacheHeader)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedCacheError(file.name) from error


def _blocks(array: Bytes) -> Iterator[memoryview]:
    return (array[start : start + _BLOCK].data for start in range(0, len(array), _BLOCK))
