"""An untrained head, as a GGUF file. From there on, training it is fine-tuning it.

Its two tables come from the target's, and stay as they are: an hour's data could not teach it what
the target knows of each token.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.models.convert.eagle_config import EagleConfig, Rope
from localspec.models.gguf.head_kinds import EAGLE3
from localspec.models.gguf.local import LocalModel
from localspec.models.gguf.writer import Planned, planned, quantized, stored_type, write_gguf
from localspec.train.data.features import Features, channel_scales, token_mass
from localspec.train.head.dimensions import Design
from localspec.train.head.export import EMBEDDINGS, NORMS, OUTPUT, QUANT, output_table

_ROPE_BASE = 100_000.0
_COVERED_MASS, _VOCABULARY_STEP = 0.99, 1024
_CHUNK_ROWS = 4096
_FIRST_LOGITS_SPREAD = 2.0

Floats = NDArray[np.float32]


def write_initial_head(
    path: Path,
    target: LocalModel,
    design: Design,
    taps: tuple[int, ...],
    features: Features,
    *,
    with_norms: bool,
    fewest_tokens: int = 0,
) -> None:
    ids = _draft_vocabulary(features, target, fewest_tokens, design.vocabulary)
    design, random = replace(design, vocabulary=len(ids)), np.random.default_rng(0)
    scales = channel_scales(features, each_tap_normalised=with_norms)

    def matrix(name: str) -> Floats:
        shape = design.matrices[name]
        values: Floats = random.standard_normal(shape, np.float32) * (0.5 / shape[1] ** 0.5)
        return values * scales if name == "fc.weight" else values

    plan = [
        planned(name, "F32", shape, partial(matrix, name))
        for name, shape in design.matrices.items()
    ]
    plan += [
        planned(name, "F32", (design.width,), np.ones(design.width, "f4").copy) for name in NORMS
    ]
    plan += _tables(ids, _output(target, ids, design.width))
    if design.width != design.target_width:  # Otherwise it borrows the target's.
        plan.append(_embeddings(target, ids, design.width))
    write_gguf(path, EAGLE3, _metadata(target, design, taps, with_norms), plan)


def tables_for(
    features: Features, head: LocalModel, target: LocalModel, fewest_tokens: int
) -> list[Planned]:
    """Choose again the tokens that a head from here scores, without changing any token's score.

    Its output layer is an affine map of the target's, which the rows that it has give back.
    """
    old = head.read_vector("d2t")
    ids = _draft_vocabulary(features, target, fewest_tokens, len(old))
    known, wanted = (target.read_rows(output_table(target), each) for each in (old, ids))
    mean, ours = known.mean(axis=0), head.read_rows(OUTPUT)
    projection = np.linalg.lstsq(known - mean, ours, rcond=1e-4)[0]
    return _tables(ids, (wanted - mean) @ projection)


def _tables(ids: NDArray[np.int64], output: Floats) -> list[Planned]:
    kind = stored_type(QUANT, output.shape)
    scores = planned(OUTPUT, kind, output.shape, partial(quantized, output, kind))
    return [planned("d2t", "I64", ids.shape, ids.copy), scores]


def _draft_vocabulary(
    features: Features, target: LocalModel, fewest: int, most: int
) -> NDArray[np.int64]:
    """Of tokens that the replies lack, the first come first, since a tokenizer's are common."""
    mass = token_mass(features, target.shape.vocabulary)
    ranked = np.argsort(-mass, kind="stable")
    needed = int(np.searchsorted(mass[ranked].cumsum(), _COVERED_MASS * mass.sum()))
    size = min(most, max(fewest, (needed // _VOCABULARY_STEP + 1) * _VOCABULARY_STEP))
    return np.sort(ranked[:size]).astype(np.int64)


def _output(target: LocalModel, ids: NDArray[np.int64], width: int) -> Floats:
    rows = target.read_rows(output_table(target), ids)
    rows -= rows.mean(axis=0)  # That moves all logits alike.
    rows = rows @ _whitening(rows, width)
    rows *= _FIRST_LOGITS_SPREAD / np.sqrt(np.square(rows).sum(axis=1).mean())
    return rows


def _embeddings(target: LocalModel, common: NDArray[np.int64], width: int) -> Planned:
    sample = target.read_rows(EMBEDDINGS, common)
    mean, shape = sample.mean(axis=0), (target.shape.vocabulary, width)
    projection, kind = _whitening(sample - mean, width), stored_type(QUANT, shape)

    def make() -> NDArray[Any]:
        chunks = np.array_split(np.arange(shape[0]), -(-shape[0] // _CHUNK_ROWS))
        narrowed = ((target.read_rows(EMBEDDINGS, ids) - mean) @ projection for ids in chunks)
        return np.concatenate([quantized(rows, kind) for rows in narrowed])

    return planned(EMBEDDINGS, kind, shape, make)


def _whitening(centred: Floats, width: int) -> Floats:
    """Project onto the rows' main directions, at about equal spreads, which is learned sooner."""
    variances, directions = np.linalg.eigh(centred.T @ centred / len(centred))  # smallest first
    spreads = np.sqrt(np.abs(variances[-width:]) + 0.01 * variances.mean() + 1e-12)
    return np.asarray(directions[:, -width:] / spreads, np.float32)


def _metadata(
    target: LocalModel, design: Design, taps: tuple[int, ...], with_norms: bool
) -> dict[str, Any]:
    return EagleConfig(
        hidden_size=design.width,
        intermediate_size=design.feed_forward,
        num_attention_heads=design.heads,
        num_key_value_heads=design.kv_heads,
        head_dim=design.head_size,
        vocab_size=target.shape.vocabulary,
        max_position_embeddings=target.shape.context,
        rope=Rope(rope_theta=_ROPE_BASE),
        taps=taps,
        fc_norm=with_norms,
        norm_output=with_norms,
    ).gguf_metadata(design.target_width)
