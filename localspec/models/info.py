"""A model as the planner sees it: from its header if that is at hand, or else from the catalog."""

import functools
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from localspec.errors import LocalspecError, SourceUnavailableError
from localspec.models.catalog.entries import Entry
from localspec.models.gguf.filenames import quant_tag
from localspec.models.gguf.local import LocalModel
from localspec.models.gguf.model import GgufModel
from localspec.models.gguf.shape import Shape
from localspec.models.gguf.weights import Weights, estimate_weights, weigh
from localspec.models.reference import (
    HubReference,
    NamedReference,
    parse_named,
    parse_reference,
)
from localspec.models.resolve import catalog_entry, open_if_here, where_to_look
from localspec.reporting import GIB, Reporter


@dataclass(frozen=True, eq=False)
class ModelInfo:
    model: str
    quant: str
    name: str
    reference: str
    shape: Shape
    weights: Weights
    gguf: GgufModel | None = None
    """A dry run needs this header, which may be that of another quant of the model."""
    sizes: dict[str, int] = field(default_factory=dict)

    @classmethod
    def listed(cls, model: str, quant: str, shape: Shape, sizes: dict[str, int]) -> Self:
        reference, weights = f"{model}:{quant}", estimate_weights(shape, quant, sizes[quant])
        return cls(model, quant, reference.split("/")[-1], reference, shape, weights, sizes=sizes)

    @classmethod
    def read(cls, gguf: GgufModel, sizes: dict[str, int] | None = None) -> Self:
        reference = parse_reference(gguf.reference)
        if isinstance(reference, Path):
            model, sizes = gguf.reference, {}
        else:
            model, sizes = reference.name, sizes or _listed_sizes(reference)
        quant = quant_of(gguf)
        return cls(model, quant, gguf.name, gguf.reference, gguf.shape, weigh(gguf), gguf, sizes)

    @functools.cached_property
    def entry(self) -> Entry | None:
        return catalog_entry(self.reference)

    @property
    def files(self) -> LocalModel:
        assert isinstance(self.gguf, LocalModel), "only a model that is on disk gets loaded"
        return self.gguf

    @property
    def bytes_read(self) -> float:
        return self.weights.bytes_read(self.shape)

    @property
    def smaller_quants(self) -> list[str]:
        smaller = [quant for quant, size in self.sizes.items() if size < self._own_size]
        return sorted(smaller, key=self.sizes.__getitem__, reverse=True)

    @property
    def larger_quants(self) -> list[str]:
        larger = [quant for quant, size in self.sizes.items() if size > self._own_size]
        return sorted(larger, key=self.sizes.__getitem__)

    @property
    def _own_size(self) -> int:
        return self.sizes.get(self.quant, self.weights.total)

    def in_quant(self, quant: str) -> Self:
        return replace(self.listed(self.model, quant, self.shape, self.sizes), gguf=self.gguf)


def find_model_info(
    model: str, reporter: Reporter, *, prefer_header: bool = False, as_draft: bool = False
) -> ModelInfo:
    """Download nothing but a header, and not even that for a name in the catalog."""
    if here := open_if_here(model, as_draft=as_draft):
        return ModelInfo.read(here)
    reference = parse_named(model)
    listed = listed_model_info(reference)
    has_gguf = any(source.format == "gguf" for source in where_to_look(reference)[1])
    wants_header = prefer_header or isinstance(reference, HubReference)
    if listed and not (wants_header and has_gguf):
        return listed
    try:
        return _from_hub(reference, reporter, as_draft=as_draft)
    except SourceUnavailableError as failure:
        if listed:
            reporter.notice(f"{failure.cause} Using the catalog's figures instead.")
            return listed
        if sizes := _listed_sizes(reference):
            fix = f"{failure.fix} Without the Hub, the catalog has {', '.join(sizes)}."
            raise SourceUnavailableError(failure.cause, fix) from failure
        raise


def quant_is_open(model: str, target: ModelInfo) -> bool:
    """MODEL leaves the quant to the planner if it names none, and the usual one is not here."""
    return not isinstance(target.gguf, LocalModel) and parse_named(model).selector is None


def listed_model_info(reference: NamedReference) -> ModelInfo | None:
    entry = catalog_entry(reference.name)
    quant, sizes = str(where_to_look(reference)[0]).upper(), _listed_sizes(reference)
    if entry is None or entry.shape is None or quant not in sizes:
        return None
    return ModelInfo.listed(reference.name, quant, entry.shape, sizes)


def _listed_sizes(reference: NamedReference) -> dict[str, int]:
    if (entry := catalog_entry(reference.name)) is None:
        return {}
    source = where_to_look(reference)[1][0]
    if isinstance(reference, HubReference) and source.format == "gguf":
        return {quant: round(gib * GIB) for quant, gib in source.gib.items()}
    return entry.sizes  # A checkpoint converts to any of them.


def _from_hub(reference: NamedReference, reporter: Reporter, *, as_draft: bool) -> ModelInfo:
    from localspec.models.hub.remote import quant_sizes, read_remote_model  # slow to import
    from localspec.models.hub.repository import Repository

    selector, sources = where_to_look(reference)
    failure: LocalspecError = SourceUnavailableError(
        f"The size of {reference.name}:{selector} is not known before it is converted.",
        "`localspec pull` it first.",
    )
    for source in [source for source in sources if source.format == "gguf"]:
        try:
            repository = Repository(source.repo, reference.revision)
            model = read_remote_model(
                reference.name, selector, repository, reporter, as_draft=as_draft
            )
            return ModelInfo.read(model, quant_sizes(repository))
        except SourceUnavailableError as error:
            failure = error
    raise failure


def quant_of(gguf: GgufModel) -> str:
    """Go by its name, or else by the type that most of its bytes have."""
    reference = parse_reference(gguf.reference)
    file_name = reference.name if isinstance(reference, Path) else reference.selector or ""
    if tag := quant_tag(file_name):
        return tag
    sizes = Counter[str]()
    for tensor in gguf.tensors:
        sizes[tensor.type] += tensor.size
    return max(sizes, key=sizes.__getitem__, default="")
