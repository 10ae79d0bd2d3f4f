"""From a model on offer to a worker, with the settings that `serve` was given."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from localspec.chat.processor import RequestProcessor
from localspec.chat.prompt import open_prompts
from localspec.config import LoadConfig
from localspec.drafters.request import DraftRequest
from localspec.engine.request import Request
from localspec.llm.loader import load_embedder
from localspec.llm.pair import Pair
from localspec.models.gguf.local import LocalModel
from localspec.models.presets import preset_for
from localspec.models.sampling import sampling_for
from localspec.plan.embedding import LONGEST_TEXT, EmbeddingPlan, plan_embedding
from localspec.plan.hardware.machine import Machine
from localspec.plan.load_plan import LoadPlan
from localspec.plan.memory.footprint import Footprint
from localspec.plan.prepare import footprint_of, prepare_beside
from localspec.reporting import Reporter
from localspec.server.embedding_worker import EmbeddingWorker
from localspec.server.jobs import Worker
from localspec.server.observer import LoadedModel
from localspec.server.offers import Offer
from localspec.server.reply_worker import ReplyWorker


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    config: LoadConfig = field(default_factory=LoadConfig)
    drafts: DraftRequest = field(default_factory=DraftRequest)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    reasoning: str | None = None
    corpus: Sequence[str] = ()
    template: tuple[str, str] | None = None
    """This and the next are for the default model alone."""
    recalibrate: bool = False


@dataclass(frozen=True)
class _Planned:
    context: int
    footprint: Callable[[], Footprint]
    """It takes a dry run, which a server of one model never needs."""
    start: Callable[[ExitStack], Worker[Any, Any]]
    reads_images: bool = False


class Loader:
    """Each model is planned as if it had the machine to itself, and only once."""

    def __init__(
        self,
        default: LoadPlan | LocalModel,
        machine: Machine,
        settings: ModelSettings,
        reporter: Reporter,
    ) -> None:
        """`machine` is as it was before any model was loaded."""
        self.machine, self.settings, self._reporter = machine, settings, reporter
        self._recalibrates = settings.recalibrate
        if isinstance(default, LoadPlan):
            self.default = Offer.of(default.target.files)
            planned = self._of_pair(default, settings.template)
        else:
            self.default, planned = Offer.of(default), self._of_embedding(default, beside=None)
        self._plans = {self.default: planned}

    def context(self, offer: Offer) -> int:
        """Until a model has been planned, this is the most that it may get."""
        if planned := self._plans.get(offer):
            return planned.context
        return min(offer.context, LONGEST_TEXT if offer.embeds else self.settings.config.ctx)

    def reads_images(self, offer: Offer) -> bool:
        if planned := self._plans.get(offer):
            return planned.reads_images
        return offer.has_projector and self.settings.config.images != "off"

    @property
    def expects_images(self) -> bool:
        return any(planned.reads_images for planned in list(self._plans.values()))

    def footprint(self, offer: Offer) -> Footprint:
        return self._plan(offer).footprint()

    def start(self, offer: Offer, resources: ExitStack) -> Worker[Any, Any]:
        return self._plan(offer).start(resources)

    def _plan(self, offer: Offer) -> _Planned:
        if offer not in self._plans:
            files, drafts = offer.open(), self.settings.drafts
            if offer.embeds:
                planned = self._of_embedding(files, beside=self.footprint(self.default))
            else:
                drafts, config = (
                    drafts.for_another_target(),
                    self.settings.config.for_another_model(),
                )
                plan = prepare_beside(files, drafts, config, self._reporter, self.machine)
                planned = self._of_pair(plan, None)
            self._plans[offer] = planned
        return self._plans[offer]

    def _of_pair(self, plan: LoadPlan, template: tuple[str, str] | None) -> _Planned:
        footprint = cache(partial(footprint_of, plan))
        start = partial(self._start_pair, plan, template)
        return _Planned(plan.config.ctx, footprint, start, plan.reads_images)

    def _of_embedding(self, files: LocalModel, *, beside: Footprint | None) -> _Planned:
        plan = plan_embedding(files, self.machine, beside=beside)
        start = partial(self._start_embedder, plan)
        return _Planned(plan.layout.capacity, lambda: plan.footprint, start)

    def _start_pair(
        self, plan: LoadPlan, chosen: tuple[str, str] | None, resources: ExitStack
    ) -> ReplyWorker:
        settings, reporter = self.settings, self._reporter
        pair = resources.enter_context(Pair(plan, reporter, recalibrate=self._recalibrates))
        self._recalibrates = False
        pair.add_corpus(settings.corpus)
        target, vocabulary = pair.target, pair.vocabulary
        prompts, stop = open_prompts(
            target, vocabulary, chosen, settings.reasoning, reporter, pair.projector
        )
        sampling = sampling_for(target, settings.sampling)
        processor = RequestProcessor(
            prompts,
            vocabulary,
            pair.config.ctx,
            Request(sampling=sampling, max_tokens=settings.max_tokens, stop=stop),
            settings.reasoning,
            finds_boundaries=pair.slots[0].needs_checkpoints,
            system=preset_for(target.reference).system,
        )
        if processor.native_format is None:
            reporter.notice(
                "The chat template has no known format for tools, so they are described in the "
                "system prompt."
            )
        return ReplyWorker(pair, processor)

    def _start_embedder(self, plan: EmbeddingPlan, resources: ExitStack) -> EmbeddingWorker:
        embedder = load_embedder(
            plan, self.machine.threads, self.settings.config.workers, self._reporter, resources
        )
        model = LoadedModel(plan.files.name, "GPU" if plan.on_gpu else "CPU", plan.layout.capacity)
        return EmbeddingWorker(model, embedder)
