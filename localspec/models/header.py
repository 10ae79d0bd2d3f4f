"""Reading a GGUF header, quickly and without trusting its counts.

The `gguf` package's reader makes an array of every token, which takes seconds on a large
vocabulary, and it reports a cut-off file as a reshape error.
"""

import hashlib
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from localspec.errors import LocalspecError

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q",
            12: "d"}  # fmt: skip
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 256 * 2**20  # the largest vocabularies take about 16 MiB
_MAX_ITEMS = 2**22
_FETCH_AGAIN = "Download it again (`localspec rm`, then `localspec pull`, if localspec fetched it)."
_OTHER_FILES = (
    (b"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to get the weights."),
    (b"<!doctype", "a web page", "Pass the page's address as MODEL instead."),
    (b"<html", "a web page", "Pass the page's address as MODEL instead."),
)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """Strings in an array stay bytes, and arrays of numbers are NumPy arrays."""
    tensor_count: int
    fingerprint: str
    """Tells models and quants apart, without reading the weights."""


class _CutOffError(Exception):
    pass


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._size = len(data)
        self.offset = 0

    def take(self, count: int) -> bytes:
        start, self.offset = self.offset, self.offset + count
        if self.offset > _MAX_HEADER_BYTES:
            raise ValueError(f"a field of {count:,} bytes")
        if self.offset > self._size:
            raise _CutOffError
        return self._data[start : self.offset]

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self) -> int:
        count: int = self.scalar("Q")
        if count > _MAX_ITEMS:
            raise ValueError(f"a count of {count:,}")
        return count

    def string(self) -> bytes:
        return self.take(_LENGTH.unpack(self.take(8))[0])

    def value(self) -> Any:
        kind = self.scalar("I")
        if kind == _STRING:
            return self.string().decode(errors="replace")
        if kind != _ARRAY:
            return self.scalar(_code(kind))
        kind, count = self.scalar("I"), self.count()
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        code = _code(kind)
        return np.frombuffer(self.take(count * struct.calcsize(code)), "<" + code)


def _code(kind: int) -> str:
    if kind not in _SCALARS:
        raise ValueError(f"a value of unknown type {kind}")
    return _SCALARS[kind]


def read_header(path: Path) -> Header:
    """Also checks that the file is as long as its tensors need."""
    try:
        with path.open("rb") as file:
            _check_magic(path, file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(path, data)
    except OSError as error:
        raise LocalspecError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except _CutOffError:
        raise LocalspecError(f"{path} is truncated inside its header.", _FETCH_AGAIN) from None
    except ValueError as error:
        raise LocalspecError(f"{path} is damaged: its header has {error}.", _FETCH_AGAIN) from error


def _check_magic(path: Path, start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if not start:
        raise LocalspecError(f"{path} is empty, not a GGUF file.", _FETCH_AGAIN)
    for signature, description, fix in _OTHER_FILES:
        if start.lstrip().lower().startswith(signature):
            raise LocalspecError(f"{path} is {description}, not a GGUF file.", fix)
    actual = "a safetensors file, " if start[8:10] == b'{"' else ""
    raise LocalspecError(f"{path} is {actual}not a GGUF file.", "Get a GGUF build of the model.")


def _parse(path: Path, data: mmap.mmap) -> Header:
    cursor = _Cursor(data)
    cursor.take(4)
    if (version := cursor.scalar("I")) not in (2, 3):
        raise LocalspecError(
            f"{path} is in GGUF version {version}, which llama.cpp does not read.",
            "Get a current build of the model.",
        )
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata = {cursor.string().decode(errors="replace"): cursor.value() for _ in range(key_count)}
    data_bytes = max((_tensor_end(cursor) for _ in range(tensor_count)), default=0)

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0:
        raise ValueError(f"an alignment of {alignment}")
    needed = cursor.offset + -cursor.offset % alignment + data_bytes
    if tensor_count and len(data) < needed:
        raise LocalspecError(
            f"{path} is truncated: it has {len(data):,} of {needed:,} bytes.", _FETCH_AGAIN
        )
    digest = hashlib.sha256(data[: cursor.offset])
    digest.update(data[-4096:])  # fine-tunes of one model may share a whole header
    return Header(metadata, tensor_count, digest.hexdigest()[:16])


def _tensor_end(cursor: _Cursor) -> int:
    """Read one tensor's record; return where its data ends, from the start of all data."""
    from gguf import GGML_QUANT_SIZES

    cursor.string()
    if (rank := cursor.scalar("I")) > 4:
        raise ValueError(f"a tensor of {rank:,} dimensions")
    elements = math.prod(cursor.scalar("Q") for _ in range(rank))
    # A type newer than the `gguf` package counts as empty, and llama.cpp checks it instead.
    block_elements, block_bytes = GGML_QUANT_SIZES.get(cursor.scalar("I"), (1, 0))
    return int(cursor.scalar("Q") + elements // block_elements * block_bytes)
