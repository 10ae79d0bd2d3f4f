"""A model with random weights, and writing it as a GGUF file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from localspec.models.chatml import CHATML
from localspec.models.generated.architectures import Sizes, full_name
from localspec.models.generated.tokenizer import CONTROLS, TOKENS, tokenizer_metadata
from localspec.models.gguf.writer import Planned, planned, quantized, stored_type, write_gguf

EPSILON = 1e-5
_TYPES = {"float32": "F32", "float16": "F16", "int32": "I32", "int64": "I64"}
Weights = dict[str, NDArray[Any]]
"""These are by a tensor's name without ".weight", and have the innermost size last."""


@dataclass(frozen=True)
class Generated:
    architecture: str
    keys: dict[str, Any]
    weights: Weights
    tokens: Sequence[str] = field(default_factory=lambda: TOKENS)
    mask: int | None = None

    def changed(
        self, keys: Mapping[str, Any] = {}, weights: Mapping[str, Any] = {}, **fields: Any
    ) -> Self:
        """A value of None removes the key or tensor."""
        keys, weights = (
            {name: value for name, value in (old | dict(new)).items() if value is not None}
            for old, new in ((self.keys, keys), (self.weights, weights))
        )
        return replace(self, keys=keys, weights=weights, **fields)

    def write(self, path: Path, quant: str | None = None) -> Path:
        """Without a `quant`, each tensor keeps its own type."""
        plan = []
        for name, values in self.weights.items():
            kind = stored_type(quant, values.shape) if quant else _TYPES[values.dtype.name]
            make = partial(quantized, values, kind) if quant else values.view
            plan.append(planned(full_name(name), kind, values.shape, make))
        return self.write_planned(path, plan)

    def write_planned(self, path: Path, plan: Sequence[Planned]) -> Path:
        """Write these tensors in place of the model's own."""
        write_gguf(path, self.architecture, self.metadata(), plan)
        return path

    def metadata(self) -> dict[str, Any]:
        keys = self.keys | {"attention.layer_norm_rms_epsilon": EPSILON}
        metadata = {
            key if key.startswith("lilicorr") else f"{self.architecture}.{key}": value
            for key, value in keys.items()
        }
        metadata |= {"tokenizer.chat_template": CHATML} | tokenizer_metadata(self.tokens)
        if self.mask is not None:
            metadata["tokenizer.ggml.mask_token_id"] = self.mask
        return metadata


def draw(sizes: Sizes, seed: int, *, context: float = 1.0) -> Weights:
    """With no `context`, a token depends only on the last."""
    random, weights = np.random.default_rng(seed), {}
    for name, shape in sizes.items():
        values = random.normal(0, 1, shape[::-1])
        if "norm" in name or name.endswith(("output_scale", "rope_freqs")):
            values = 1 + 0.2 * context * values.clip(-2, 2)
        elif name.endswith("ssm_a"):
            values = -0.1 * abs(values)
        elif name == "output":
            values *= 3 / np.sqrt(shape[0])
            values[: len(CONTROLS)] = 0  # A reply never ends.
        elif name != "token_embd":
            values /= np.sqrt(shape[0])
        if any(part in name for part in ("attn_output", "ffn_down", "ssm_out")):
            values *= context
        if name.endswith("attn_q_norm"):  # Gemma does not scale its scores.
            values *= 0.4
        weights[name] = values.astype(np.float32)
    return weights
