"""Multi-token prediction (MTP) heads, which lie inside a model's files or in a sidecar."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from localspec.drafters import head_spec
from localspec.drafters.head_drafter import HeadDrafter
from localspec.engine.spec_decode.asks import Asking, answer_alone
from localspec.errors import LocalspecError
from localspec.models.catalog.entries import Head
from localspec.models.gguf import architectures
from localspec.models.gguf.filenames import is_gguf_name, shard_names
from localspec.models.gguf.head_kinds import ASSISTANT, MTP, head_kind
from localspec.models.gguf.local import open_model
from localspec.models.gguf.model import GgufModel, RemoteModel
from localspec.models.gguf.weights import Weights
from localspec.models.info import ModelInfo
from localspec.models.library.installed import installed_models
from localspec.models.reference import parse_named, where_to_look
from localspec.runtime.batches.part import HeadPart
from localspec.runtime.batches.scores import Scores
from localspec.runtime.batches.state_log import States
from localspec.runtime.layout import Wiring

if TYPE_CHECKING:  # Planning must not load llama.cpp.
    from localspec.runtime.head import HeadSlot

_SIDECAR_WORDS = ("mtp", "assistant")
_SHARED_CACHE_KEYS = ("key_length", "value_length", "key_length_swa", "value_length_swa")


class MtpSpec(head_spec.HeadSpec):
    kind = MTP

    @classmethod
    def discover(cls, target: ModelInfo) -> Iterator[str]:
        """Yield references that `auto` tries before the catalog's other heads, the best first."""
        if _has_inner_head(target):
            yield MTP
        yield from (head.reference for head in head_spec.catalog_heads(target) if head.kind == MTP)
        if target.gguf:
            yield from _sidecars(target.gguf, target)

    @classmethod
    def is_declared(cls, target: ModelInfo) -> bool:
        """Say whether the target claims to hold a head. The weights may still be missing."""
        has_layers = target.gguf and target.gguf.header.number("nextn_predict_layers")
        return bool(has_layers) or _has_inner_head(target)

    @classmethod
    def inside(cls, target: ModelInfo) -> Self:
        """Describe the head in the target's files, without checking it."""
        wiring, layers = Wiring(is_nextn=True, subset=head_spec.subset_of(target)), 1
        if target.gguf:
            wiring, layers = _wiring_and_layers(target.gguf, target)
        shape = head_spec.like_target(target, layers)
        weights = Weights.in_one_layer(target.weights.unused)
        info = ModelInfo(MTP, "", MTP, MTP, shape, weights, target.gguf)
        return cls(info, wiring, layers, is_inside=True)

    @classmethod
    def read(cls, head: GgufModel, target: ModelInfo) -> Self:
        wiring, layers = _wiring_and_layers(head, target)
        shape = head_spec.like_target(target, layers, has_cache=not wiring.shares_cache)
        return cls(head_spec.head_info(head, target, shape), wiring, layers)

    @classmethod
    def listed(cls, head: Head, target: ModelInfo) -> Self:
        info, subset = head_spec.listed_head_info(head, target), head_spec.subset_of(target)
        if subset:  # A sidecar has its own output layer, and an assistant's is narrow.
            most = info.weights.total // subset.vocabulary
            subset = replace(subset, row_bytes=min(subset.row_bytes, most))
        return cls(info, Wiring(shares_cache=not head.own_cache, is_nextn=True, subset=subset))

    def problems(self, head: GgufModel, target: ModelInfo) -> Iterator[str]:
        if self.wiring.shares_cache:
            yield from head_spec.mismatches(head, target, "embedding_length_out")
            yield from _assistant_problems(head, target.gguf) if target.gguf else ()
            return
        yield from () if self.is_inside else head_spec.mismatches(head, target, "embedding_length")
        own, end = head.header.architecture, head.header.number("block_count")
        if self.is_inside and not _has_inner_head(target):
            yield "its header declares MTP layers, but the file lacks their weights"
        if own not in architectures.WITH_MTP:
            yield f"llama.cpp cannot run the MTP layers of {own} models"
        if target.gguf and (other := target.gguf.header.architecture) != own:
            yield f"it is a head for {own} models, and the target is a {other}"
        if not 0 < self.layers < end:
            yield f"its header declares {self.layers} MTP layers among {end}"
        if self.layers > 1 and own not in architectures.WITH_SEVERAL_MTP_LAYERS:
            yield f"it has {self.layers} MTP layers, and llama.cpp runs only one for {own} models"
        for layer, part in product(range(end - self.layers, end), ("eh_proj", "enorm", "hnorm")):
            if not head.tensor(name := f"blk.{layer}.nextn.{part}.weight"):
                yield f"its header declares an MTP layer, but the file lacks its weights ({name})"

    def drafter(self, name: str, slot: "HeadSlot") -> HeadDrafter:
        if self.wiring.shares_cache:
            return AssistantDrafter(name, slot)
        if self.wiring.has_several_layers:
            return LayeredMtpDrafter(name, slot, self.layers)
        return MtpDrafter(name, slot)


class MtpDrafter(HeadDrafter):
    """One layer proposes each later token from its own state."""

    def _append(self, tokens: Sequence[int], states: States) -> Asking[Any]:
        return self._decode(HeadPart(tokens, states))

    def _begin(self, tokens: Sequence[int], states: States) -> Asking[Scores]:
        (scores,), self._state = yield from self._decode(HeadPart(tokens, states, 1, 1, 1))
        return scores

    def _extend(self, token: int) -> Asking[Scores]:
        return self._begin([token], self._state)

    def _take(self, tokens: Sequence[int], rows: range) -> tuple[Sequence[int], States]:
        if rows.start == 1 and not self._rows:  # The first token has a row too, with no state.
            nothing = np.zeros((1, self._head.states.width), np.float32)
            answer_alone(self._append(tokens[:1], nothing))
            self._rows.append(0)
        return super()._take(tokens, rows)


class LayeredMtpDrafter(MtpDrafter):
    """Each draft token has a layer. The layers share the cache's cells, each with its own keys.

    So every layer reads every row, into cells that were freed for it just before.
    """

    def __init__(self, name: str, head: "HeadSlot", layers: int) -> None:
        super().__init__(name, head)
        self.max_draft_length = layers

    def _append(self, tokens: Sequence[int], states: States, first: int = 0) -> Asking[None]:
        length = self._head.length
        for layer in range(first, self.max_draft_length):
            self._head.rewind(length)
            yield from self._decode(HeadPart(tokens, states, layer=layer))

    def _begin(self, tokens: Sequence[int], states: States) -> Asking[Scores]:
        length = self._head.length
        yield from self._append(tokens, states, first=1)
        self._newest = length + len(tokens) - 1
        self._tokens, self._states = [tokens[-1]], [states[-1]]
        return (yield from self._score(0, length, tokens, states))

    def _extend(self, token: int) -> Asking[Scores]:
        """The next layer has seen none of the draft yet."""
        self._tokens.append(token)
        layer = len(self._tokens) - 1
        return self._score(layer, self._newest, self._tokens, np.array(self._states))

    def _score(
        self, layer: int, position: int, tokens: Sequence[int], states: States
    ) -> Asking[Scores]:
        self._head.rewind(position)
        (scores,), (state,) = yield from self._decode(HeadPart(tokens, states, 1, 1, 1, layer))
        self._states.append(state)
        return scores


class AssistantDrafter(MtpDrafter):
    """Gemma's head attends to the target's cache, and proposes all tokens from one position."""

    def _append(self, tokens: Sequence[int], states: States) -> Asking[None]:
        """The head has no cache to fill."""
        yield from ()

    def _begin(self, tokens: Sequence[int], states: States) -> Asking[Scores]:
        return super()._begin(tokens[-1:], states[-1:])

    def _take(self, tokens: Sequence[int], rows: range) -> tuple[Sequence[int], States]:
        return tokens[rows.start : rows.stop], self._head.states.read(rows.start - 1, rows.stop - 1)

    def _next_row(self) -> int:
        return self._head.states.end


def _wiring_and_layers(head: GgufModel, target: ModelInfo) -> tuple[Wiring, int]:
    own = [each.name for each in head.tensors if each.name.endswith("shared_head_head.weight")]
    subset = head_spec.subset_of(target, head, *own, *head_spec.OUTPUT_TENSORS)
    layers = head.header.number("nextn_predict_layers")
    is_assistant = head.header.architecture == ASSISTANT
    wiring = Wiring(
        shares_cache=is_assistant,
        states_for_all_rows=head.header.architecture in architectures.WITH_MTP_STATES_FOR_ALL_ROWS,
        is_nextn=True,
        has_several_layers=layers > 1 and not is_assistant,
        subset=subset if len(own) < 2 else None,  # Each layer's own would need a copy.
    )
    return wiring, layers


def _has_inner_head(target: ModelInfo) -> bool:
    if target.gguf:
        return any(".nextn.eh_proj" in tensor.name for tensor in target.gguf.tensors)
    heads = target.entry.heads if target.entry else ()
    repos = [head.repo for head in heads if head.kind == MTP and not head.file]
    return bool(repos) and where_to_look(parse_named(target.reference))[1][0].repo in repos


def _sidecars(files: GgufModel, target: ModelInfo) -> list[str]:
    """List the heads in the target's repository, or those beside its file, the best first."""
    if isinstance(files, RemoteModel):
        return [f"{files.repo}:{name}" for name in files.sidecars[:1]]
    installed = installed_models()
    if own := next((each for each in installed if each.reference == files.reference), None):
        references = [f"{own.repo}:{name}" for name in own.sidecars]
        here = {each.reference for each in installed if each.complete}
        return sorted(references, key=lambda reference: reference not in here)[:1]
    path, likeness = target.files.shards[0], dict[str, float]()
    for file in _named_like_sidecars(path):
        with suppress(LocalspecError):
            head = open_model(file, as_draft=True)
            if head_kind(head.header, head.tensors) == MTP:
                MtpSpec.read(head, target).checked(target)
                names = file.name.lower(), path.name.lower()
                likeness[str(file)] = SequenceMatcher(None, *names).ratio()
    # One folder may hold two models of the same dimensions.
    return sorted(likeness, key=lambda file: -likeness[file])


def _named_like_sidecars(target: Path) -> list[Path]:
    with suppress(OSError):
        files = [*target.parent.iterdir(), *target.parent.glob("[Mm][Tt][Pp]/*")]
        firsts = {file.with_name(shard_names(file.name)[0]) for file in files}
        return sorted(
            file
            for file in firsts - {target}
            if is_gguf_name(file.name)
            and any(word in str(file.relative_to(target.parent)).lower() for word in _SIDECAR_WORDS)
        )
    return []


def _assistant_problems(head: GgufModel, target: GgufModel) -> Iterator[str]:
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


def _attention_kinds(model: GgufModel) -> list[tuple[bool, int]]:
    header, layers = model.header, model.header.number("block_count")
    sliding = map(bool, header.by_layer("attention.sliding_window_pattern", layers))
    heads = header.by_layer("attention.head_count", layers)
    kv_heads = header.by_layer("attention.head_count_kv", layers, otherwise=heads)
    return list(zip(sliding, kv_heads, strict=True))
