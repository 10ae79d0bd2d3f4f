"""The config.json of an EAGLE-3 or 3.1 checkpoint, in the original or speculators layout."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.models.gguf.head_kinds import EAGLE3
from localspec.models.gguf.header import read_header
from localspec.models.gguf.model import HEAD_VERSION, VERSION_KEY
from localspec.models.gguf.shape import Positive

CONFIG = "config.json"
EAGLE_TAPS = 3
ASSUMED_LAYERS = "assumed_target_block_count"
"""Where a checkpoint names no taps, this key of its head says which depth they were chosen for."""
_TAPS = "eagle_aux_hidden_state_layer_ids"
_Factor = Annotated[float, Meta(gt=0, le=1e12)]


class Rope(Struct, frozen=True):
    rope_type: str = "default"
    rope_theta: _Factor = 10000.0
    factor: _Factor = 1.0
    low_freq_factor: _Factor = 1.0
    high_freq_factor: _Factor = 4.0
    original_max_position_embeddings: Positive = 8192
    beta_fast: _Factor = 32.0
    beta_slow: _Factor = 1.0

    def llama3_divisors(self, head_size: int) -> NDArray[np.float32]:
        frequencies = self.rope_theta ** (-np.arange(0, head_size, 2) / head_size)
        turns = self.original_max_position_embeddings * frequencies / math.tau
        kept = np.interp(turns, (self.low_freq_factor, self.high_freq_factor), (0, 1))
        return np.asarray(1 / (kept + (1 - kept) / self.factor), np.float32)


class EagleConfig(Struct, frozen=True):
    hidden_size: Positive
    intermediate_size: Positive
    num_attention_heads: Positive
    vocab_size: Positive
    rope: Rope
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    num_hidden_layers: Positive = 1
    max_position_embeddings: Positive = 2048
    rms_norm_eps: _Factor = 1e-6
    hidden_act: str = "silu"
    partial_rotary_factor: _Factor = 1.0
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    taps: tuple[Annotated[int, Meta(ge=0, le=2**20)], ...] = msgspec.field(default=(), name=_TAPS)
    """The head reads the inputs of these layers of the target, or else of the usual ones."""

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def gguf_metadata(self, target_width: int) -> dict[str, Any]:
        rope = self.rope
        keys: dict[str, Any] = {
            "block_count": 1,
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "vocab_size": self.vocab_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": rope.rope_theta,
            "target_layers": list(self.taps),
            "target_hidden_size": target_width,
            "norm_before_residual": self.norm_before_residual,
            "norm_before_fc": self.norm_before_fc,
            "fc_norm": self.fc_norm,
            "norm_output": self.norm_output,
        }
        if rope.rope_type in ("linear", "yarn"):
            keys |= {"rope.scaling.type": rope.rope_type, "rope.scaling.factor": rope.factor}
        if rope.rope_type == "yarn":
            keys["rope.scaling.original_context_length"] = rope.original_max_position_embeddings
            keys["rope.scaling.yarn_beta_fast"] = rope.beta_fast
            keys["rope.scaling.yarn_beta_slow"] = rope.beta_slow
        own = {f"{EAGLE3}.{key}": value for key, value in keys.items()}
        return own | {"tokenizer.ggml.model": "none", VERSION_KEY: HEAD_VERSION}


def parse_config(text: str, origin: str) -> EagleConfig:
    fix = "Use the file that was published with the weights."
    try:
        fields = _flattened(json.loads(text))
        config = msgspec.convert(fields, EagleConfig, strict=False)
    except json.JSONDecodeError as error:
        raise LocalspecError(f"{origin}, line {error.lineno}: {error.msg}.", fix) from None
    except msgspec.ValidationError as error:
        raise LocalspecError(f"{origin} does not describe a head: {error}.", fix) from None
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise LocalspecError(f"{origin} does not describe a head.", fix) from None
    for key, value, supported in (
        ("num_hidden_layers", config.num_hidden_layers, (1,)),
        ("hidden_act", config.hidden_act, ("silu",)),
        ("partial_rotary_factor", config.partial_rotary_factor, (1,)),
        ("rope_type", config.rope.rope_type, ("default", "linear", "llama3", "yarn")),
    ):
        if value not in supported:
            raise LocalspecError(
                f"{origin} has a {key} of {value}, which llama.cpp does not run in a head.",
                "Choose another head.",
            )
    return config


def _flattened(document: dict[str, Any]) -> dict[str, Any]:
    top, nested = _given(document), _given(document.get("eagle_config"))
    if _TAPS in nested:  # SpecForge and ModelOpt name layers by their outputs.
        nested[_TAPS] = [layer + 1 for layer in nested[_TAPS]]
    fields = nested | top | _given(top.get("transformer_layer_config"))
    rope = _given(fields.get("rope_scaling")) | _given(fields.get("rope_parameters"))
    older = {"rope_theta": fields.get("rope_theta"), "rope_type": rope.get("type")}
    return fields | {"rope": _given(older) | rope}


def _given(table: dict[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (table or {}).items() if value is not None}


def usual_taps(target_layers: int) -> tuple[int, ...]:
    """EAGLE-3 reads an early layer, a middle one and a late one."""
    return 2, target_layers // 2, target_layers - 3


def is_converted_for(path: Path, target_layers: int) -> bool:
    """A file that is missing or damaged counts as unconverted, since it is also made again."""
    try:
        return read_header(path).number(ASSUMED_LAYERS) in (0, target_layers)
    except LocalspecError:
        return False


def id_map_problems(ids: np.ndarray, vocabulary: int) -> Iterator[str]:
    if not ids.size or ids.min() < 0 or ids.max() >= vocabulary:
        yield "its d2t map names tokens that the target does not have"
    if len(np.unique(ids)) < len(ids):
        yield "its d2t map names a token twice, so it holds offsets or is damaged"
