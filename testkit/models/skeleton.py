"""GGUF files of real architectures, from a shape: a header and a hole, or small random weights."""

import math
import os

import gguf
import numpy as np
import pytest

from localspec.models.generated.architectures import full_name
from localspec.models.generated.targets import header_of
from localspec.models.gguf.writer import add_metadata
from testkit.models.weight_types import WEIGHT_TYPES

# By the start of a catalog name; the first match counts.
ARCHITECTURES = {
    "qwen3-coder-next": "qwen3next",
    "qwen3.": "qwen35",
    "qwen3": "qwen3",
    "qwen2": "qwen2",
    "gemma-4": "gemma4",
    "gemma-3": "gemma3",
    "gpt-oss": "gpt-oss",
    "": "llama",
}


def architecture_of(entry):
    name = next(name for start, name in ARCHITECTURES.items() if entry.name.startswith(start))
    return f"{name}moe" if entry.shape.experts and name in ("qwen3", "qwen35") else name


def write_skeleton(path, architecture, shape, *, random_weights=False, weight_type=None):
    """With a `weight_type`, the matrices are of that type, and the hole is filled at random."""
    model, tensors = header_of(architecture, shape)
    writer = gguf.GGUFWriter(path, architecture)
    add_metadata(writer, model.metadata())

    random, hole, planned = np.random.default_rng(0), 0, []
    for name, sizes in tensors.items():  # with the innermost size first
        name = full_name(name)
        if random_weights:
            values = random.normal("norm" in name, 0.2, sizes[::-1])
            writer.add_tensor(name, values.astype(np.float32))
            continue
        is_matrix = len(sizes) > 1 and name.endswith("weight") and sizes[0] % 32 == 0
        is_quantized = is_matrix and "gate_inp" not in name
        kind = WEIGHT_TYPES[(weight_type or "Q8_0") if is_quantized else "F32"]
        size = kind.bytes_for(math.prod(sizes))
        writer.add_tensor_info(name, sizes[::-1], np.dtype(np.float32), size, kind.number)
        planned.append((name, kind, sizes))
        hole += 0 if weight_type else size + -size % 32
    if hole > 2**28 and os.name == "nt":
        pytest.skip("needs sparse files: on Windows the holes would fill the disk")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file() if random_weights else writer.write_ti_data_to_file()
    for name, kind, sizes in planned if weight_type else ():
        writer.write_tensor_data(random_tensor(random, name, kind, sizes))
    writer.close()
    if hole:
        os.truncate(path, path.stat().st_size + hole + 32)
    return path


def random_tensor(random, name, kind, sizes, scale=1.0):
    count, spread = math.prod(sizes), scale * sizes[0] ** -0.5
    if len(sizes) > 1 and count % 256 == 0:
        return kind.draw(random, count, spread)
    mean = 1 if "norm" in name else -1 if name.endswith("ssm_a") else 0  # A state must decay.
    return random.normal(mean, 0.1, count).astype(np.float32)
