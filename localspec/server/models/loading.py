"""From a model on offer to a worker, with the settings that `serve` was given."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from localspec.config import LoadConfig
from localspec.drafters.request import DraftRequest
from localspec.engine.request import Request
from localspec.llm.jobs import Worker
from localspec.llm.loader import load_embedder
from localspec.llm.pair import Pair
from localspec.models.gguf.local import LocalModel
from localspec.models.names import NamedModel
from localspec.models.sampling import sampling_for
from localspec.pipeline.processor import RequestProcessor
from localspec.pipeline.prompt import open_prompts
from localspec.plan.embedding import LONGEST_TEXT, EmbeddingPlan, plan_embedding
from localspec.plan.hardware.machine import Machine
from localspec.plan.load_plan import LoadPlan
from localspec.plan.memory.footprint import Footprint
from localspec.plan.prepare import footprint_of, prepare_beside
from localspec.reporting import Reporter
from localspec.server.embedding_worker import EmbeddingWorker
from localspec.server.models.registry import Offer
from localspec.server.observer import LoadedModel
from localspec.server.reply_worker import ReplyWorker
from localspec.store.stamps import Stamp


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
    model: NamedModel
    stamps: Sequence[Stamp]
    context: int
    footprint: Callable[[], Footprint]
    """It takes a dry run, which a server of one model never needs."""
    start: Callable[[ExitStack], Worker[Any, Any]]
    reads_images: bool = False


class Loader:
    """Each model is planned as if it had the machine to itself, and again only if it changes."""

    def __init__(
        self,
        default: Offer,
        plan: LoadPlan | None,
        machine: Machine,
        settings: ModelSettings,
        reporter: Reporter,
    ) -> None:
        """`plan` is the default's, unless that embeds. `machine` is as it was before any load."""
        self.machine, self.settings, self._reporter = machine, settings, reporter
        self._recalibrates = settings.recalibrate
        self.default = default
        self._plans = {default: self._of_pair(default, plan)} if plan else {}

    def is_outdated(self, offer: Offer) -> bool:
        """Say whether any of its files, or its preset, has changed since it was planned."""
        if (planned := self._plans.get(offer)) is None:
            return False
        return planned.model != offer.model or not all(it.is_current for it in planned.stamps)

    def forget(self, offer: Offer) -> None:
        self._plans.pop(offer, None)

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
            files, is_default = offer.model.open(may_embed=True), offer == self.default
            drafts, config = self.settings.drafts, self.settings.config
            if not is_default:
                drafts, config = drafts.for_another_target(), config.for_another_model()
            if files.embeds:
                self._plans[offer] = self._of_embedding(offer, files)
            else:
                plan = prepare_beside(files, drafts, config, self._reporter, self.machine)
                self._plans[offer] = self._of_pair(offer, plan)
        return self._plans[offer]

    def _of_pair(self, offer: Offer, plan: LoadPlan) -> _Planned:
        footprint, template = cache(partial(footprint_of, plan)), self.settings.template
        start = partial(self._start_pair, plan, template if offer == self.default else None)
        return _Planned(
            offer.model, plan.stamps, plan.config.ctx, footprint, start, plan.reads_images
        )

    def _of_embedding(self, offer: Offer, files: LocalModel) -> _Planned:
        is_beside = offer != self.default and self.default in self._plans
        plan = plan_embedding(
            files, self.machine, beside=self.footprint(self.default) if is_beside else None
        )
        start, context = partial(self._start_embedder, plan), plan.layout.capacity
        return _Planned(offer.model, [files.stamp], context, lambda: plan.footprint, start)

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
            system=target.preset.system,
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
