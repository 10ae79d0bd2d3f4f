"""What a kind of drafter states about itself: its memory, its cost and how it is built.

A spec is one drafter that has been matched to its target. It may rest on the catalog, on a remote
header or on local files, and only the last kind can be built.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from localspec.engine.costs.cost_model import CostModel
from localspec.engine.decoder import Decoder
from localspec.engine.spec_decode.drafter import NeuralDrafter
from localspec.models.gguf.local import LocalModel
from localspec.models.info import ModelInfo
from localspec.reporting import Reporter
from localspec.runtime.layout import Wiring
from localspec.store.stamps import Stamp

if TYPE_CHECKING:  # Planning must not load llama.cpp.
    from localspec.runtime.context import Context
    from localspec.runtime.head import HeadContext
    from localspec.runtime.vocabulary import Vocabulary

RelativeTime = Callable[[ModelInfo], float]
"""This gives the estimated time of a model's plain step, in plain steps of the target."""


class DraftCost(NamedTuple):
    """Both costs are in plain steps of the target."""

    each_token: float
    each_draft: float = 0.0


class DraftCache(Protocol):
    """This is a drafter's KV cache for one slot."""

    def rewind(self, length: int) -> None: ...

    def copy(self) -> Any: ...

    def restore(self, saved: Any) -> None: ...


class BuiltDrafter(NamedTuple):
    """There is one of these for each slot."""

    drafter: NeuralDrafter
    cache: DraftCache
    own_text: Callable[[Sequence[int]], list[int]] = list
    """This gives the tokens that the cache holds for a text of the target's."""


class DrafterHost(Protocol):
    """A spec loads its drafter through this, beside the target. The host frees what it opened."""

    reporter: Reporter

    @property
    def vocabulary(self) -> "Vocabulary":
        """This is the target's vocabulary."""

    @property
    def has_images(self) -> bool:
        """The target's text may hold the rows of images."""

    def open_model(self, model: ModelInfo) -> "Context": ...

    def open_head(self, head: ModelInfo, wiring: Wiring, *, is_inside: bool) -> "HeadContext": ...

    def cost_model(self, model: ModelInfo, decoder: Decoder) -> CostModel: ...


@dataclass(frozen=True, eq=False)
class DrafterSpec(ABC):
    kind: ClassVar[str]
    info: ModelInfo
    """The planner works out the drafter's memory from this shape and these weights."""
    is_inside: bool = field(default=False, kw_only=True)
    """The drafter's weights are part of the target's files."""

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def key(self) -> str:
        """Stored acceptance is found by this text, which also tells two drafters apart."""
        if self.info.gguf is None:
            return self.info.reference
        fingerprint = self.info.gguf.header.fingerprint
        return f"{fingerprint} {self.kind}" if self.is_inside else fingerprint

    @property
    def stamp(self) -> Stamp:
        return self.info.gguf.stamp if isinstance(self.info.gguf, LocalModel) else Stamp()

    @property
    def is_foreign(self) -> bool:
        """A drafter from another family splits text differently and agrees less often."""
        return False

    @abstractmethod
    def cost(self, target: ModelInfo, relative_time: RelativeTime) -> DraftCost: ...

    @abstractmethod
    def build(self, name: str, host: DrafterHost) -> list[BuiltDrafter]: ...
