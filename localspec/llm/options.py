"""How a model is to be loaded and to answer, as flags or arguments say."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from localspec.config import LoadConfig
from localspec.drafters.request import DraftRequest
from localspec.llm.learner import Learner
from localspec.models.gguf.model import GgufModel
from localspec.models.presets import advised_settings
from localspec.pipeline.request import TemplateFile
from localspec.reporting import Reporter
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
    learner: Callable[[Any, Reporter], Learner] | None = None
    """For --learn, this makes the learner of an LLM. Only the layers above know how to train."""

    def settings_for(self, model: GgufModel) -> dict[str, Any]:
        """Return the settings that apply where a request leaves them open."""
        return advised_settings(model) | dict(self.settings)

    def for_another_model(self) -> Self:
        config, drafts = self.config.for_another_model(), self.drafts.for_another_target()
        return replace(self, config=config, drafts=drafts, template=None, recalibrate=False)
