"""How a model is to be loaded and to answer, as flags or arguments say."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from localspec.config import LoadConfig
from localspec.drafters.request import DraftRequest
from localspec.pipeline.request import TemplateFile
from localspec.sampling import Settings


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    config: LoadConfig = field(default_factory=LoadConfig)
    drafts: DraftRequest = field(default_factory=DraftRequest)
    settings: Settings = field(default_factory=dict)
    """These come before the model's own, and after a request's."""
    template: TemplateFile | None = None
    corpus: Sequence[str] = ()
    recalibrate: bool = False

    def for_another_model(self) -> Self:
        config, drafts = self.config.for_another_model(), self.drafts.for_another_target()
        return replace(self, config=config, drafts=drafts, template=None, recalibrate=False)
