"""Reading a safetensors file one tensor at a time. NumPy has no BF16, so values stay bytes."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError, reading
from localspec.models.gguf.signatures import SIGNATURE_BYTES, refuse_lfs_pointer

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_VALUE_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4}
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Record(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def raw_rows(self) -> NDArray[np.uint8]:
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        return data.reshape(self.shape[0], -1)

    def as_float32(self) -> NDArray[np.float32]:
        values = gguf.dequantize(self.raw_rows(), gguf.GGMLQuantizationType[self.dtype])
        return values.reshape(self.shape)

    def as_int64(self) -> NDArray[np.int64]:
        values = self.raw_rows().ravel().view({"I64": "<i8", "I32": "<i4"}[self.dtype])
        return values.astype(np.int64).reshape(self.shape)

    def split(self, values: int) -> Iterator[Self]:
        (rows, *rest), row_bytes = self.shape, self.size // self.shape[0]
        step = max(1, values // math.prod(rest))
        for start in range(0, rows, step):
            count, offset = min(step, rows - start), self.offset + start * row_bytes
            yield replace(self, shape=(count, *rest), offset=offset, size=count * row_bytes)


def checkpoint_tensors(files: Mapping[str, Path]) -> dict[str, StoredTensor]:
    shards = (file for name, file in files.items() if name.endswith(".safetensors"))
    return {name: tensor for shard in shards for name, tensor in list_tensors(shard).items()}


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    def start_of(length: int) -> bytes:
        with path.open("rb") as file:
            return file.read(length)

    with reading(path):
        return read_listing(path, path.stat().st_size, start_of)


def read_listing(
    path: Path, size: int, start_of: Callable[[int], bytes]
) -> dict[str, StoredTensor]:
    """`start_of(length)` gives the file's first `length` bytes, or more."""
    refuse_lfs_pointer(str(path), start := start_of(SIGNATURE_BYTES), "a safetensors file")
    data_start = 8 + int.from_bytes(start[:8], "little")
    damaged = LocalspecError(f"{path} is damaged, or no safetensors file.", "Download it again.")
    if data_start > min(size, _MAX_HEADER_BYTES):
        raise damaged
    try:
        listed = json.loads(start_of(data_start)[8:data_start])
        listed.pop("__metadata__", None)
        records = msgspec.convert(listed, dict[str, _Record])
    except (AttributeError, TypeError, ValueError, RecursionError, msgspec.ValidationError):
        raise damaged from None
    tensors = {}
    for name, record in records.items():
        begin, end = record.data_offsets
        each = _VALUE_BYTES.get(record.dtype)
        if end < begin or (each and end - begin != each * math.prod(record.shape)):
            raise damaged
        if data_start + end > size:
            raise LocalspecError(f"{path} is truncated, at {size:,} bytes.", "Download it again.")
        tensors[name] = StoredTensor(
            path, record.dtype, record.shape, data_start + begin, end - begin
        )
    return tensors
