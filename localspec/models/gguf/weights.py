"""A model's weights by where they can go: from its tensors, or estimated from a file's size."""

import functools
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from localspec.models.gguf.model import GgufModel
from localspec.models.gguf.shape import Shape
from localspec.reporting import GIB
from localspec.runtime.layout import EXPERT_TENSORS

_BLOCK = re.compile(r"blk\.(\d+)\.")
_LOOKED_UP = ("token_embd.weight", "per_layer_token_embd.weight", "position_embd.weight")
_REPACKED_ON_X86 = {"Q4_0", "Q4_K", "IQ4_NL", "MXFP4", "Q2_K"}
# Of the type that a quant is named after, by the digit in its name. The lowest of each family.
_BITS = {1: 1.5, 2: 2.6, 3: 3.4, 4: 4.25, 5: 5.5, 6: 6.56, 8: 8.5, 16: 16, 32: 32}
_LISTING_STEP = GIB // 10
_BYTES_PER_ENTRY, _MOST_ENTRIES_PER_TOKEN = 250, 2.6  # An entry is a token or a merge.


@dataclass(frozen=True)
class Weights:
    """Sizes are in bytes. Every tensor is in one of `inputs`, `layers`, `output` and `unused`."""

    inputs: int
    """A step reads only one row of these tables, so they stay on the CPU."""
    layers: tuple[int, ...]
    experts: tuple[int, ...]
    output: int
    """This includes the embeddings, if those are tied to it."""
    unused: int = 0
    """A draft head inside the model is not loaded with it."""
    tied: int = 0
    """A GPU, or ggml when it repacks them, takes a second copy of the embeddings in `output`."""
    tied_type: str = ""
    tokenizer: int = 0
    """llama.cpp and the header each hold it in RAM. It is no part of the total."""
    uncertainty: int = 0
    """A listed size may have been rounded down by this much."""

    @classmethod
    def in_one_layer(cls, size: int) -> Self:
        return cls(inputs=0, layers=(size,), experts=(0,), output=0)

    @functools.cached_property
    def total(self) -> int:
        return self.inputs + sum(self.layers) + self.output + self.unused

    def bytes_read(self, shape: Shape) -> float:
        """Return the bytes that the decoding of one token reads."""
        return self.output + sum(self.layers) - shape.idle_share * sum(self.experts)

    @property
    def repacked_copy(self) -> int:
        """The stock kernels for this kind of CPU may take a second copy of tied embeddings."""
        repacked = self.tied_type in _REPACKED_ON_X86 or (
            self.tied_type != "F32" and _repacks_most_types()
        )
        return self.tied if repacked else 0


def weigh(model: GgufModel) -> Weights:
    shape = model.shape
    layers, experts = [0] * shape.layers, [0] * shape.layers
    inputs = output = unused = tied = 0
    tied_type = ""
    for tensor in model.tensors:
        if block := _BLOCK.match(tensor.name):
            if (layer := int(block[1])) >= shape.layers:
                unused += tensor.size
                continue
            layers[layer] += tensor.size
            experts[layer] += tensor.size if re.search(EXPERT_TENSORS, tensor.name) else 0
        elif shape.tied and tensor.name == "token_embd.weight":
            output, tied, tied_type = output + tensor.size, tensor.size, tensor.type
        elif tensor.name in _LOOKED_UP:
            inputs += tensor.size
        else:
            output += tensor.size
    merges = model.header.metadata.get("tokenizer.ggml.merges")
    entries = shape.vocabulary + (len(merges) if isinstance(merges, list) else 0)
    tokenizer = entries * _BYTES_PER_ENTRY
    return Weights(
        inputs, tuple(layers), tuple(experts), output, unused, tied, tied_type, tokenizer
    )


def estimate_weights(shape: Shape, quant: str, size: int) -> Weights:
    """Err towards the GPU: what can stay on the CPU is taken at its smallest."""
    mean_bits = 8 * size / (shape.billions * 1e9)
    low_bits = _BITS.get(quant_bits(quant), mean_bits)
    # These quants shrink mostly the experts, and keep the rest at 8 bits or near it.
    uneven = bool(shape.experts) and quant.startswith(("UD-", "MXFP"))
    rest_bits = max(mean_bits, 8.5) if uneven else max(mean_bits * 1.1, low_bits)

    table = shape.vocabulary * shape.width
    looked_up = shape.vocabulary * shape.per_layer_width * shape.layers
    if not shape.tied:
        looked_up += table
    # No more than a real model could spare, whatever a user's catalog says.
    inputs = min(size // 2, round(looked_up * (8.5 if quant == "MXFP4" else low_bits) / 8))
    output = min(size - inputs, round(table * max(low_bits, 8.5 if uneven else _BITS[6]) / 8))
    body, experts = size - inputs - output, 0
    if shape.experts:
        dense = shape.billions * 1e9 - _expert_parameters(shape) - looked_up - table
        experts = max(0, body - round(max(0, dense) * rest_bits / 8))
    layer, extra = divmod(body, shape.layers)
    return Weights(
        inputs=inputs,
        layers=(layer,) * shape.layers,
        experts=(experts // shape.layers,) * shape.layers,
        output=output + extra,
        tied=output if shape.tied else 0,
        tokenizer=round(shape.vocabulary * _MOST_ENTRIES_PER_TOKEN * _BYTES_PER_ENTRY),
        uncertainty=min(_LISTING_STEP // 2, size // 25),
    )


def quant_bits(quant: str) -> int:
    number = re.search(r"\d+", quant)
    return int(number[0]) if number else 0


def active_billions(shape: Shape) -> float:
    idle = shape.idle_share * _expert_parameters(shape) / 1e9
    return max(shape.billions / 100, shape.billions - idle)


def _expert_parameters(shape: Shape) -> float:
    if not (experts := shape.experts):
        return 0
    # Some models have experts in only some layers, or two matrices in each rather than three.
    every_layer = 3 * shape.width * experts.feed_forward * experts.count * shape.layers
    return min(every_layer, 0.98e9 * shape.billions)


@functools.cache
def _repacks_most_types() -> bool:
    """ARM processors do, and Intel's with AMX."""
    with suppress(OSError):
        if "amx_int8" in Path("/proc/cpuinfo").read_text():
            return True
    return platform.machine().lower() in ("arm64", "aarch64")
