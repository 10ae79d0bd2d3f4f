"""An EAGLE-3 or 3.1 safetensors checkpoint, and the GGUF file that it becomes."""

import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.models.convert.eagle_config import (
    ASSUMED_LAYERS,
    EAGLE_TAPS,
    EagleConfig,
    id_map_problems,
    usual_taps,
)
from localspec.models.convert.llama import pair_neighbours
from localspec.models.convert.safetensors import StoredTensor
from localspec.models.gguf.head_kinds import EAGLE3
from localspec.models.gguf.header import Header
from localspec.models.gguf.model import GgufModel
from localspec.models.gguf.writer import Planned, planned, quantized, stored_type, write_gguf
from localspec.reporting import Advance

HEAD_QUANTS = ("Q8_0", "Q4_0", "F16", "F32")

_NAMES = {
    "fc": "fc", "input_norm": "enc.output_norm", "norm": "output_norm", "lm_head": "output",
    "embed_tokens": "token_embd", "input_layernorm": "blk.0.attn_norm",
    "hidden_norm": "blk.0.attn_norm_2", "post_attention_layernorm": "blk.0.ffn_norm",
    "self_attn.q_proj": "blk.0.attn_q", "self_attn.k_proj": "blk.0.attn_k",
    "self_attn.v_proj": "blk.0.attn_v", "self_attn.o_proj": "blk.0.attn_output",
    "mlp.gate_proj": "blk.0.ffn_gate", "mlp.up_proj": "blk.0.ffn_up",
    "mlp.down_proj": "blk.0.ffn_down",
}  # fmt: skip
_PREFIX = re.compile(r"^(model\.)?(midlayer\.|layers\.0\.)?")
_UNUSED = re.compile(r"t2d|verifier_.*|.*rotary_emb\.inv_freq")
_TAP_NORMS = [f"fc_norm.{tap}" for tap in range(EAGLE_TAPS)]
_CHUNK_VALUES = 2**22


def is_eagle3(stored: Mapping[str, StoredTensor]) -> bool:
    """DFlash has a hidden_norm too, but outside its layers."""
    return any(re.search(r"(midlayer|layers\.0)\.hidden_norm\.", name) for name in stored)


class EagleCheckpoint:
    """None of the weights is read until `write`."""

    def __init__(
        self, origin: str, config: EagleConfig, stored: Mapping[str, StoredTensor], quant: str
    ) -> None:
        self._origin, self._config, self._quant = origin, config, quant
        named = {_PREFIX.sub("", name).removesuffix(".weight"): t for name, t in stored.items()}
        self._stored = {name: t for name, t in named.items() if not _UNUSED.fullmatch(name)}
        if "lm_head" not in self._stored:  # The head borrows the target's, which needs no map.
            self._stored.pop("d2t", None)
        fused = self._stored["fc"].shape[-1:] if "fc" in self._stored else ()
        self._target_width = math.prod(fused) // EAGLE_TAPS
        self._check_tensors()

    def preview(self, name: str, reference: str, target_layers: int) -> GgufModel:
        metadata = {
            key: np.array(value) if isinstance(value, list) else value
            for key, value in self._metadata(target_layers).items()
        }
        tensors = tuple(tensor for tensor, _ in self._plan())
        header = Header(metadata | {"general.architecture": EAGLE3}, tensors, reference)
        return GgufModel(name, reference, header, tensors)

    def write(self, path: Path, target_layers: int, advance: Advance) -> None:
        write_gguf(path, EAGLE3, self._metadata(target_layers), self._plan(), advance)

    def _metadata(self, target_layers: int) -> dict[str, Any]:
        config = msgspec.structs.replace(
            self._config,
            taps=self._config.taps or usual_taps(target_layers),
            norm_before_fc="input_norm" in self._stored,
            fc_norm=_TAP_NORMS[0] in self._stored,
        )
        assumed = {} if self._config.taps else {f"{EAGLE3}.{ASSUMED_LAYERS}": target_layers}
        return config.gguf_metadata(self._target_width) | assumed

    def _plan(self) -> list[Planned]:
        plan = []
        for name in sorted(self._stored.keys() & _NAMES):
            shape = self._stored[name].shape
            kind = stored_type(self._quant, shape)
            make = partial(self._weights, name, kind)
            plan.append(planned(f"{_NAMES[name]}.weight", kind, shape, make))
        if "d2t" in self._stored:
            plan.append(planned("d2t", "I64", self._stored["d2t"].shape, self._id_map))
        if (rope := self._config.rope).rope_type == "llama3":
            divisors = rope.llama3_divisors(self._config.head_size)
            plan.append(planned("rope_freqs.weight", "F32", divisors.shape, divisors.copy))
        return plan

    def _weights(self, name: str, kind: str) -> NDArray[Any]:
        stored, gains = self._stored[name], np.ones(1, np.float32)
        # llama.cpp refuses a tensor that it does not know, so the taps' gains join the projection.
        if name == "fc" and _TAP_NORMS[0] in self._stored:
            gains = np.concatenate([self._stored[norm].as_float32() for norm in _TAP_NORMS])
        chunks = (part.as_float32() * gains for part in stored.split(_CHUNK_VALUES))
        rows = np.concatenate([quantized(chunk, kind) for chunk in chunks])
        is_rotated = name in ("self_attn.q_proj", "self_attn.k_proj")
        return pair_neighbours(rows, self._config.head_size) if is_rotated else rows

    def _id_map(self) -> NDArray[np.int64]:
        offsets = self._stored["d2t"].as_int64()
        ids = offsets + np.arange(len(offsets))
        if problem := next(id_map_problems(ids, self._config.vocab_size), None):
            raise self._refusal(problem)
        return ids

    def _check_tensors(self) -> None:
        expected = self._expected_shapes()
        for name, tensor in self._stored.items():
            if name not in expected:
                raise self._refusal(f"llama.cpp's EAGLE-3 has no place for its tensor {name}")
            if tensor.dtype not in (("I64", "I32") if name == "d2t" else ("F32", "F16", "BF16")):
                raise self._refusal(f"its tensor {name} is of type {tensor.dtype}")
        for name, shape in expected.items():
            if name not in self._stored:
                raise self._refusal(f"it lacks the tensor {name}")
            if (actual := self._stored[name].shape) != shape or 0 in shape:
                raise self._refusal(f"its tensor {name} is {actual}, where {shape} was expected")

    def _expected_shapes(self) -> dict[str, tuple[int, ...]]:
        config, stored, taps = self._config, self._stored, EAGLE_TAPS * self._target_width
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = (
            n * config.head_size for n in (config.num_attention_heads, config.kv_heads)
        )
        norms = ("norm", "input_layernorm", "hidden_norm", "post_attention_layernorm")
        shapes: dict[str, tuple[int, ...]] = {"fc": (width, taps), **dict.fromkeys(norms, (width,))}
        shapes |= {"self_attn.q_proj": (queries, 2 * width), "self_attn.o_proj": (width, queries)}
        shapes |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, 2 * width))
        shapes |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, width))
        shapes["mlp.down_proj"] = (width, inner)
        scored = math.prod(stored["d2t"].shape) if "d2t" in stored else config.vocab_size
        optional = {"embed_tokens": (config.vocab_size, width), "lm_head": (scored, width)}
        shapes |= {name: s for name, s in (optional | {"d2t": (scored,)}).items() if name in stored}
        if config.norm_before_fc or "input_norm" in stored:
            shapes["input_norm"] = (taps,)
        if config.fc_norm or _TAP_NORMS[0] in stored:
            shapes |= dict.fromkeys(_TAP_NORMS, (self._target_width,))
        return shapes

    def _refusal(self, problem: str) -> LocalspecError:
        return LocalspecError(
            f"Cannot convert {self._origin}: {problem}.",
            "Check that its files belong together, or choose another head.",
        )
