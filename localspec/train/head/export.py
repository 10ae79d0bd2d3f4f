"""The tensors of an EAGLE head's GGUF file, and writing it again with trained weights."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from localspec.models.gguf.head_kinds import EAGLE3
from localspec.models.gguf.local import LocalModel
from localspec.models.gguf.model import HEAD_VERSION, VERSION_KEY
from localspec.models.gguf.writer import Planned, planned, quantized, stored_type, write_gguf
from localspec.store.files import replacing

EMBEDDINGS, OUTPUT, FUSION = "token_embd.weight", "output.weight", "fc.weight"
NORMS = tuple(
    f"{name}.weight"
    for name in ("blk.0.attn_norm", "blk.0.attn_norm_2", "blk.0.ffn_norm", "output_norm")
)
QUANT = "Q8_0"


def output_table(model: LocalModel) -> str:
    return OUTPUT if model.tensor(OUTPUT) else EMBEDDINGS


def export_head(
    start: LocalModel,
    trained: Mapping[str, NDArray[np.float32]],
    path: Path,
    quant: str = QUANT,
    *,
    tables: Sequence[Planned] = (),
) -> None:
    """The `tables` take the place of the start's tensors of the same names."""
    plan, replaced = list(tables), {each.tensor.name for each in tables}
    for tensor in (each for each in start.tensors if each.name not in replaced):
        name, shape = tensor.name, tensor.shape
        if name not in trained:
            plan.append(planned(name, tensor.type, shape, start.stored(name)[1].view))
            continue
        # llama.cpp rounds a matrix's input to its type. The taps' few huge values would overflow
        # F16, and leave the rest of a Q8_0 block with no precision.
        kind = "BF16" if name == FUSION and quant != "F32" else stored_type(quant, shape)
        plan.append(planned(name, kind, shape, partial(quantized, trained[name], kind)))
    metadata = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in start.header.metadata.items()
        if key.startswith(f"{EAGLE3}.")
    }
    metadata |= {f"{EAGLE3}.vocab_size": start.shape.vocabulary, "tokenizer.ggml.model": "none"}
    # Files are told apart by their headers, and each head has a record of its own acceptance.
    digest = hashlib.sha256()
    for array in trained.values():
        digest.update(array.tobytes())
    metadata |= {VERSION_KEY: HEAD_VERSION, "localspec.weights": digest.hexdigest()[:16]}
    with replacing(path, private=True) as scratch:  # A head can repeat its data.
        write_gguf(scratch, EAGLE3, metadata, plan)
