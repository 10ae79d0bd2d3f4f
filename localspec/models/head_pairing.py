"""Whether a draft head belongs to its target. Most of what is checked would abort llama.cpp."""

from collections.abc import Iterator
from dataclasses import replace
from operator import ne

import numpy as np

from localspec.errors import LocalspecError
from localspec.models import architectures
from localspec.models.checked import DFLASH, EAGLE3, HEAD_KINDS, MTP, Gguf
from localspec.models.heads import EAGLE_TAPS, HeadSpec, read_spec
from localspec.models.local import LocalModel
from localspec.models.pairing import MAX_DIFFERING_SHARE, first_difference
from localspec.models.shape import Shape
from localspec.runtime.layout import FINAL_STATE

HEAD_FIX = "`localspec drafts` lists the drafters that work with it."
_SHARED_CACHE_KEYS = ("key_length", "value_length", "key_length_swa", "value_length_swa")


def variant_problem(kind: str) -> str | None:
    if kind in (MTP, EAGLE3, DFLASH):
        return None
    return f"it is a {HEAD_KINDS[kind]} head, a variant of DFlash that localspec does not run"


def check_head(head: Gguf, name: str, shape: Shape, target: Gguf | None) -> HeadSpec:
    """Without the target's header, only its dimensions can be compared."""
    spec = read_spec(head)
    if problem := variant_problem(spec.kind) or next(_problems(head, spec, shape, target), None):
        subject = f"The MTP head in {name} cannot draft" if spec.inside else None
        subject = subject or f"{head.name} cannot draft for {name}"
        raise LocalspecError(f"{subject}: {problem}.", HEAD_FIX)
    if target and target.header.architecture in architectures.WITH_FINAL_STATE_AS_A_TAP:
        layers = (FINAL_STATE if layer == shape.layers else layer for layer in spec.wiring.layers)
        return replace(spec, wiring=replace(spec.wiring, layers=tuple(layers)))
    return spec


def _problems(head: Gguf, spec: HeadSpec, shape: Shape, target: Gguf | None) -> Iterator[str]:
    """Only the first is read, so each check may rely on those before it."""
    if not spec.inside:
        yield from _of_width(head, spec, shape)
        yield from _of_tokenizer(head, shape, target)
    if spec.wiring.shares_cache:
        yield from _of_assistant(head, target)
    elif spec.kind == MTP:
        yield from _of_mtp(head, spec, target)
    else:
        yield from _of_taps(spec, shape, target)
        yield from _of_tables(head, shape)
        yield from _of_eagle(head, spec) if spec.kind == EAGLE3 else _of_block(spec)


def _of_width(head: Gguf, spec: HeadSpec, shape: Shape) -> Iterator[str]:
    key = "embedding_length_out" if spec.wiring.shares_cache else "embedding_length"
    width = head.header.number("target_hidden_size" if spec.kind == EAGLE3 else key)
    if width != shape.width:
        yield f"it is a head for a model {width:,} wide, and the target is {shape.width:,}"


def _of_tokenizer(head: Gguf, shape: Shape, target: Gguf | None) -> Iterator[str]:
    """Ids are not translated for a head. A few spellings may differ, such as its mask's."""
    if (size := head.shape.vocabulary) != shape.vocabulary:
        yield f"its tokenizer has {size:,} tokens, and the target's {shape.vocabulary:,}"
    if target and isinstance(ours := head.header.metadata.get("tokenizer.ggml.tokens"), list):
        theirs = target.header.metadata["tokenizer.ggml.tokens"]
        if (count := sum(map(ne, ours, theirs))) > MAX_DIFFERING_SHARE * size:
            difference = first_difference(theirs, ours).rstrip(".")
            yield f"{count:,} of its tokens are not the target's. {difference}"


def _of_mtp(head: Gguf, spec: HeadSpec, target: Gguf | None) -> Iterator[str]:
    own, end = head.header.architecture, head.header.number("block_count")
    if own not in architectures.WITH_MTP:
        yield f"llama.cpp cannot run the MTP layers of {own} models"
    if target and (other := target.header.architecture) != own:
        yield f"it is a head for {own} models, and the target is a {other}"
    if not 0 < spec.layers < end:
        yield f"its header declares {spec.layers} MTP layers among {end}"
    if spec.layers > 1 and own not in architectures.WITH_SEVERAL_MTP_LAYERS:
        yield f"it has {spec.layers} MTP layers, and llama.cpp runs only one for {own} models"
    for layer in range(end - spec.layers, end):
        for part in ("eh_proj", "enorm", "hnorm"):
            if not head.tensor(name := f"blk.{layer}.nextn.{part}.weight"):
                yield f"its header declares an MTP layer, but the file lacks its weights ({name})"


def _of_assistant(head: Gguf, target: Gguf | None) -> Iterator[str]:
    if target is None:
        return
    if (other := target.header.architecture) != "gemma4":
        yield f"it is an assistant for Gemma 4, and the target is a {other}"
    for key in _SHARED_CACHE_KEYS:
        ours, theirs = (each.header.number(f"attention.{key}") for each in (head, target))
        if ours != theirs:
            yield f"it reads the target's cache, but its {key} is {ours} and the target's {theirs}"
    # Its windowed layers read the target's last layer but one, and its full layers the last.
    read = _attention_kinds(target)[-2:]
    if [slides for slides, _ in read] != [True, False] or set(_attention_kinds(head)) - set(read):
        yield "it reads the target's cache, but their last layers attend differently"


def _attention_kinds(model: Gguf) -> list[tuple[bool, int]]:
    """(whether it has a window, its KV heads) for each layer."""
    header, layers = model.header, model.header.number("block_count")
    sliding = map(bool, header.by_layer("attention.sliding_window_pattern", layers))
    heads = header.by_layer("attention.head_count", layers)
    kv_heads = header.by_layer("attention.head_count_kv", layers, otherwise=heads)
    return list(zip(sliding, kv_heads, strict=True))


def _of_taps(spec: HeadSpec, shape: Shape, target: Gguf | None) -> Iterator[str]:
    architecture = target.header.architecture if target else None
    if architecture and architecture not in architectures.TAPPED:
        yield f"llama.cpp has no taps for the hidden states of {architecture} models"
    if not spec.wiring.layers:
        yield "its header names no layers of the target to read"
    one_more = architectures.TAPPED_AFTER_THE_LAST_LAYER | architectures.WITH_FINAL_STATE_AS_A_TAP
    end = shape.layers + (architecture is None or architecture in one_more)
    for layer in spec.wiring.layers:
        if not 0 <= layer < end:
            yield f"it reads layer {layer}, and the target's layers are 0 to {end - 1}"


def _of_tables(head: Gguf, shape: Shape) -> Iterator[str]:
    """A head may borrow the target's embeddings and output layer, or score fewer tokens."""
    embeddings, output = head.tensor("token_embd.weight"), head.tensor("output.weight")
    if not (embeddings and output) and head.shape.width != shape.width:
        yield (
            f"it borrows the target's {'output layer' if embeddings else 'embeddings'}, but is "
            f"{head.shape.width:,} wide and the target {shape.width:,}"
        )
    if embeddings and embeddings.shape[0] < shape.vocabulary:
        yield f"it has embeddings for only {embeddings.shape[0]:,} of {shape.vocabulary:,} tokens"
    if (ids := head.tensor("d2t")) is None:
        return
    if ids.type != "I64" or not output:
        yield "its reduced vocabulary needs an output layer and a d2t map of type I64"
    if isinstance(head, LocalModel):
        yield from id_map_problems(head.read_vector("d2t"), shape.vocabulary)


def id_map_problems(ids: np.ndarray, vocabulary: int) -> Iterator[str]:
    if not ids.size or ids.min() < 0 or ids.max() >= vocabulary:
        yield "its d2t map names tokens that the target does not have"
    if len(np.unique(ids)) < len(ids):
        yield "its d2t map names a token twice, so it holds offsets or is damaged"


def _of_eagle(head: Gguf, spec: HeadSpec) -> Iterator[str]:
    header = head.header
    if (spec.layers, len(spec.wiring.layers)) != (1, EAGLE_TAPS):
        yield (
            f"it has {spec.layers} layers and reads {len(spec.wiring.layers)} of the target's, "
            f"where llama.cpp runs 1 and {EAGLE_TAPS}"
        )
    if header.number("attention.key_length") != header.number("attention.value_length"):
        yield "its keys and values differ in size"
    if header.value("fc_norm") and header.value("norm_before_fc"):
        yield "it has both fc_norm and norm_before_fc, which cannot be applied in the right order"


def _of_block(spec: HeadSpec) -> Iterator[str]:
    assert spec.block is not None
    size, mask, vocabulary, candidates = spec.block
    if not 0 <= mask < vocabulary:
        yield "its header names no mask token"
    if size < 2 or candidates > vocabulary:
        yield f"its header gives a block of {size} with {candidates} candidates for each place"
