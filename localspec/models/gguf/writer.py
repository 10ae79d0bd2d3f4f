"""Writing a GGUF file, with one tensor in memory at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from localspec.models.gguf.header import Tensor
from localspec.reporting import Advance


class Planned(NamedTuple):
    tensor: Tensor
    make: Callable[[], NDArray[Any]]


def planned(
    name: str, kind: str, shape: tuple[int, ...], make: Callable[[], NDArray[Any]]
) -> Planned:
    values, size = _block(kind)
    return Planned(Tensor(name, kind, shape, 0, math.prod(shape) // values * size), make)


def stored_type(quant: str, shape: tuple[int, ...]) -> str:
    """Gains keep their precision, and rows that do not divide into blocks cannot be quantized."""
    return "F32" if len(shape) == 1 else "F16" if shape[-1] % _block(quant)[0] else quant


def quantized(values: NDArray[Any], kind: str) -> NDArray[Any]:
    return gguf.quantize(np.asarray(values, np.float32), gguf.GGMLQuantizationType[kind])


def write_gguf(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    plan: Sequence[Planned],
    advance: Advance = lambda done: None,
) -> None:
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        add_metadata(writer, metadata)
        write_tensors(writer, plan, advance)


def add_metadata(writer: gguf.GGUFWriter, metadata: Mapping[str, Any]) -> None:
    """An integer that is not in a list is written unsigned, as llama.cpp wants a count."""
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        is_count = kind == gguf.GGUFValueType.INT32
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)


def write_tensors(writer: gguf.GGUFWriter, plan: Sequence[Planned], advance: Advance) -> None:
    """Finish a file whose metadata has been added."""
    for tensor, _ in plan:
        raw = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.size, raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    done, total = 0, sum(tensor.size for tensor, _ in plan)
    for tensor, make in plan:
        writer.write_tensor_data(make())
        done += tensor.size
        advance(done / total)


def _block(kind: str) -> tuple[int, int]:
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
