"""Reading a safetensors file one tensor at a time. NumPy has no BF16, so values stay bytes."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def raw_rows(self) -> NDArray[np.uint8]:
        """[shape[0], bytes a row]"""
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        return data.reshape(self.shape[0], -1)

    def as_float32(self) -> NDArray[np.float32]:
        data = self.raw_rows().ravel()
        if self.dtype == "BF16":  # the upper half of a float32
            return (data.view("<u2").astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        values = data.view({"F16": "<f2", "F32": "<f4"}[self.dtype])
        return values.astype(np.float32).reshape(self.shape)


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if header_size > path.stat().st_size:
            raise ValueError(f"{path.name} is not a safetensors file")
        records = json.loads(file.read(header_size))
    records.pop("__metadata__", None)
    tensors = {}
    for name, record in records.items():
        start, end = record["data_offsets"]
        tensors[name] = StoredTensor(
            path, record["dtype"], tuple(record["shape"]), 8 + header_size + start, end - start
        )
    return tensors
