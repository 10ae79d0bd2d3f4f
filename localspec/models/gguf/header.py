"""Reading a GGUF header, quickly and without trusting its counts.

The `gguf` package's reader makes an array of every token, which takes seconds on a large
vocabulary, and it reports a cut-off file as a reshape error.
"""

import hashlib
import math
import mmap
import struct
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from localspec.errors import LocalspecError, reading
from localspec.models.gguf.signatures import FETCH_AGAIN, SIGNATURE_BYTES, check_is_gguf

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q",
            12: "d"}  # fmt: skip
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# Real files stay under 50 MiB, a million strings, 100 keys and 50,000 tensors.
_MAX_HEADER_BYTES = 128 * 2**20
_MAX_STRINGS, _MAX_KEYS, _MAX_TENSORS = 2**21, 2**14, 2**17
_StartOf = Callable[[int], mmap.mmap | bytes]
"""This gives so many of a file's first bytes, or more."""


class Tensor(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    """The innermost size comes last, as in NumPy."""
    offset: int
    """This counts from the start of all tensors' data."""
    size: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """Strings in an array stay bytes, and arrays of numbers are NumPy arrays."""
    tensors: tuple[Tensor, ...]
    fingerprint: str
    """Timings and plans go by this. Files whose weights differ may share it, so nothing may that
    is computed from the weights: that goes by a `Stamp`, or by `digest_of`."""
    data_start: int = 0

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def value(self, key: str) -> Any:
        """Look up one of the architecture's own keys."""
        return self.metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str) -> int:
        """Return 0 unless the key holds a count."""
        value = self.value(key)
        return max(0, value) if isinstance(value, int) else 0

    def by_layer(self, key: str, layers: int, otherwise: list[int] | None = None) -> list[int]:
        """A key may hold one count for all layers, or one for each."""
        value = self.value(key)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biu" and len(value) >= layers:
            return [max(0, int(count)) for count in value[:layers]]
        return otherwise if value is None and otherwise else [self.number(key)] * layers


class _Cursor:
    def __init__(self, size: int, start_of: _StartOf) -> None:
        self.size, self._start_of = size, start_of
        self.data = start_of(min(size, SIGNATURE_BYTES))
        self.offset = self._strings = 0

    def take(self, count: int) -> bytes:
        start, self.offset = self.offset, self.offset + count
        if self.offset > _MAX_HEADER_BYTES:
            raise ValueError(f"a field of {count:,} bytes")
        if self.offset > self.size:
            raise EOFError
        if self.offset > len(self.data):
            self.data = self._start_of(self.offset)
        return self.data[start : self.offset]

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self, most: int, what: str) -> int:
        count: int = self.scalar("Q")
        if count > most:
            raise ValueError(f"an absurd count of {what}, {count:,}")
        return count

    def string(self) -> bytes:
        return self.take(_LENGTH.unpack(self.take(8))[0])

    def strings(self) -> list[bytes]:
        count = self.count(_MAX_STRINGS - self._strings, "strings")
        self._strings += count
        found, unpack = list[bytes](), _LENGTH.unpack_from
        while len(found) < count:
            found.append(self.string())
            # Those that are wholly at hand need no checks, which would take most of the time.
            data, at, last = self.data, self.offset, min(len(self.data), _MAX_HEADER_BYTES) - 8
            for _ in range(count - len(found)):
                if at > last or (end := at + 8 + unpack(data, at)[0]) > last:
                    break
                found.append(data[at + 8 : end])
                at = end
            self.offset = at
        return found

    def value(self) -> Any:
        kind = self.scalar("I")
        if kind == _STRING:
            return self.string().decode(errors="replace")
        if kind != _ARRAY:
            return self.scalar(_code(kind))
        if (kind := self.scalar("I")) == _STRING:
            return self.strings()
        code, count = _code(kind), self.count(_MAX_HEADER_BYTES, "numbers")
        return np.frombuffer(self.take(count * struct.calcsize(code)), "<" + code)


def _code(kind: int) -> str:
    if kind not in _SCALARS:
        raise ValueError(f"a value of unknown type {kind}")
    return _SCALARS[kind]


def read_header(path: Path) -> Header:
    """Also check that the file is as long as its tensors need."""
    with reading(path):
        if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
            raise LocalspecError(f"{path} is a folder, pipe or device.", "Give a .gguf file.")
        with path.open("rb") as file:
            check_is_gguf(str(path), file.read(SIGNATURE_BYTES))  # An empty file cannot be mapped.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return parse_header(str(path), len(data), lambda _: data, ending=data[-4096:])


def parse_header(name: str, size: int, start_of: _StartOf, ending: bytes = b"") -> Header:
    """The fingerprint covers the file's `ending` too, where that is at hand."""
    cursor = _Cursor(size, start_of)
    check_is_gguf(name, cursor.data[:SIGNATURE_BYTES])
    try:
        metadata, tensors, data_start = _parse(name, cursor)
    except EOFError:
        raise LocalspecError(f"{name} is truncated inside its header.", FETCH_AGAIN) from None
    except ValueError as error:
        raise LocalspecError(f"{name} is damaged: its header has {error}.", FETCH_AGAIN) from error
    digest = hashlib.sha256(cursor.data[: cursor.offset])
    digest.update(ending)
    return Header(metadata, tensors, digest.hexdigest()[:16], data_start)


def _parse(name: str, cursor: _Cursor) -> tuple[dict[str, Any], tuple[Tensor, ...], int]:
    cursor.take(4)
    if (version := cursor.scalar("I")) not in (2, 3):
        form = "big-endian" if version in (2 << 24, 3 << 24) else f"in GGUF version {version}"
        raise LocalspecError(
            f"{name} is {form}, which llama.cpp does not read here.",
            "Get another build of the model.",
        )
    tensor_count, key_count = cursor.count(_MAX_TENSORS, "tensors"), cursor.count(_MAX_KEYS, "keys")
    metadata = {cursor.string().decode(errors="replace"): cursor.value() for _ in range(key_count)}
    tensors = tuple(_read_tensor(cursor) for _ in range(tensor_count))

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0:
        raise ValueError(f"an alignment of {alignment}")
    data_bytes = max((tensor.offset + tensor.size for tensor in tensors), default=0)
    data_start = cursor.offset + -cursor.offset % alignment
    needed = data_start + data_bytes
    if tensors and cursor.size < needed:
        raise LocalspecError(
            f"{name} is truncated: it has {cursor.size:,} of {needed:,} bytes.", FETCH_AGAIN
        )
    return metadata, _with_unknown_sizes(tensors, cursor.size - data_start), data_start


def _with_unknown_sizes(tensors: tuple[Tensor, ...], data_bytes: int) -> tuple[Tensor, ...]:
    """A tensor of a type newer than the `gguf` package is taken to end where the next begins."""
    offsets = sorted({tensor.offset for tensor in tensors})
    ends = dict(pairwise([*offsets, data_bytes]))
    return tuple(
        tensor._replace(size=ends[tensor.offset] - tensor.offset) if not tensor.type else tensor
        for tensor in tensors
    )


def _read_tensor(cursor: _Cursor) -> Tensor:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    name = cursor.string().decode(errors="replace")
    if (rank := cursor.scalar("I")) > 4:
        raise ValueError(f"a tensor of {rank:,} dimensions")
    shape = tuple(cursor.scalar("Q") for _ in range(rank))[::-1] or (1,)
    if max(*shape, math.prod(shape)) >= 2**48:
        raise ValueError(f"a tensor of the absurd shape {shape}")
    kind, offset = cursor.scalar("I"), cursor.scalar("Q")
    if kind not in GGML_QUANT_SIZES:
        return Tensor(name, "", shape, offset, 0)
    block_elements, block_bytes = GGML_QUANT_SIZES[kind]
    size = math.prod(shape) // block_elements * block_bytes
    return Tensor(name, GGMLQuantizationType(kind).name, shape, offset, size)
