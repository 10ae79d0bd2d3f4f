"""A model as the planner sees it: from its header if that is at hand, or else from the catalog."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from localspec.errors import LocalspecError, SourceUnavailableError
from localspec.models.checked import Gguf
from localspec.models.filenames import quant_tag
from localspec.models.heads import HeadSpec
from localspec.models.local import LocalModel
from localspec.models.reference import (
    HubReference,
    NamedReference,
    parse_named,
    parse_reference,
)
from localspec.models.resolve import catalog_entry, open_if_here, where_to_look
from localspec.models.shape import Shape
from localspec.plan.memory.weights import Weights, estimate_weights, weigh
from localspec.reporting import GIB, Reporter


@dataclass(frozen=True, eq=False)
class Candidate:
    model: str
    """A catalog name, a repository or a path."""
    quant: str
    name: str
    """For display."""
    reference: str
    """The MODEL argument for just this quant."""
    shape: Shape
    weights: Weights
    gguf: Gguf | None = None
    """The header of this or another quant of it, for a dry run."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the quants on offer."""
    head: HeadSpec | None = None

    @classmethod
    def listed(cls, model: str, quant: str, shape: Shape, sizes: dict[str, int]) -> Self:
        reference, weights = f"{model}:{quant}", estimate_weights(shape, quant, sizes[quant])
        return cls(model, quant, reference.split("/")[-1], reference, shape, weights, sizes=sizes)

    @classmethod
    def read(cls, gguf: Gguf, sizes: dict[str, int] | None = None) -> Self:
        reference = parse_reference(gguf.reference)
        if isinstance(reference, Path):
            model, file_name, sizes = gguf.reference, reference.name, {}
        else:
            model, file_name = reference.name, reference.selector or ""
            sizes = sizes or _listed_sizes(reference)
        quant = quant_tag(file_name) or _commonest_type(gguf)
        return cls(model, quant, gguf.name, gguf.reference, gguf.shape, weigh(gguf), gguf, sizes)

    @property
    def smaller_quants(self) -> list[str]:
        """The nearest first, as for `larger_quants`."""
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


def find_candidate(
    model: str, reporter: Reporter, *, prefer_header: bool = False, as_draft: bool = False
) -> Candidate:
    """Downloads nothing but a header, and not even that for a name in the catalog."""
    if here := open_if_here(model, as_draft=as_draft):
        return Candidate.read(here)
    reference = parse_named(model)
    listed = listed_candidate(reference)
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


def quant_is_open(model: str, target: Candidate) -> bool:
    """Whether MODEL leaves the quant to us: it names none, and the usual one is not here."""
    return not isinstance(target.gguf, LocalModel) and parse_named(model).selector is None


def listed_candidate(reference: NamedReference) -> Candidate | None:
    entry = catalog_entry(reference.name)
    quant, sizes = str(where_to_look(reference)[0]).upper(), _listed_sizes(reference)
    if entry is None or entry.shape is None or quant not in sizes:
        return None
    return Candidate.listed(reference.name, quant, entry.shape, sizes)


def _listed_sizes(reference: NamedReference) -> dict[str, int]:
    if (entry := catalog_entry(reference.name)) is None:
        return {}
    source = where_to_look(reference)[1][0]
    if isinstance(reference, HubReference) and source.format == "gguf":
        return {quant: round(gib * GIB) for quant, gib in source.gib.items()}
    return entry.sizes  # A checkpoint converts to any of them.


def _from_hub(reference: NamedReference, reporter: Reporter, *, as_draft: bool) -> Candidate:
    from localspec.models.distant import quant_sizes, read_distant_model  # slow to import
    from localspec.models.hub import Repository

    selector, sources = where_to_look(reference)
    failure: LocalspecError = SourceUnavailableError(
        f"The size of {reference.name}:{selector} is not known before it is converted.",
        "`localspec pull` it first.",
    )
    for source in [source for source in sources if source.format == "gguf"]:
        try:
            repository = Repository(source.repo, reference.revision)
            model = read_distant_model(
                reference.name, selector, repository, reporter, as_draft=as_draft
            )
            return Candidate.read(model, quant_sizes(repository))
        except SourceUnavailableError as error:
            failure = error
    raise failure


def _commonest_type(gguf: Gguf) -> str:
    sizes = Counter[str]()
    for tensor in gguf.tensors:
        sizes[tensor.type] += tensor.size
    return max(sizes, key=sizes.__getitem__, default="")
