"""Loading a target and its drafters into llama.cpp, as the plan lays them out."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from localspec.engine.costs.cost_model import CostModel
from localspec.engine.decoder import Decoder
from localspec.errors import AllocationError, LocalspecError
from localspec.llm.calibration import CalibrationStore
from localspec.models.gguf.head_kinds import HEAD_TITLES
from localspec.models.info import ModelInfo
from localspec.plan.hardware.limits import performance_cores
from localspec.plan.load_plan import LoadPlan
from localspec.plan.memory.footprint import counting_head_layers, is_mapped
from localspec.plan.messages import what_to_lower
from localspec.reporting import Reporter
from localspec.runtime.context import Context
from localspec.runtime.head import HeadContext
from localspec.runtime.layout import Wiring
from localspec.runtime.library import rpc
from localspec.runtime.library.threads import ThreadPool
from localspec.runtime.library.turns import in_turn
from localspec.runtime.model import Model
from localspec.runtime.projector import Projector
from localspec.runtime.subset.tables import StoredLayer
from localspec.runtime.vocabulary import Vocabulary


def start_threads(threads: int, resources: ExitStack) -> ThreadPool:
    """They keep to the performance cores, unless the user asks for more than there are."""
    cpus = [cpu for core in performance_cores() for cpu in core]
    # ggml takes the thread that makes a pool for the pool's first.
    pool = in_turn(lambda _: ThreadPool(threads, cpus if threads <= len(cpus) else ()))
    return resources.enter_context(closing(pool))


def load_context(
    plan: LoadPlan, model: ModelInfo, reporter: Reporter, resources: ExitStack, pool: ThreadPool
) -> Context:
    """Load the target or a draft model, which `resources` will free."""
    drafted = not plan.has_separate_slots
    with_head = model is plan.target and plan.drafters.has_inner_head
    with _advising(plan, is_draft=model is not plan.target):
        weights = load_weights(plan, model, reporter, resources, with_head=with_head)
        layout = plan.layout(
            model,
            can_branch=drafted and not weights.has_state and not weights.window,
            together=drafted or bool(weights.window),  # Separate windows were not planned for.
        )
        context = resources.enter_context(closing(Context(weights, layout, plan.machine.threads)))
    pool.attach(context.handle)
    return context


def load_projector(
    plan: LoadPlan, target: Context, reporter: Reporter, resources: ExitStack
) -> Projector | None:
    if not (plan.reads_images and plan.projector and (path := plan.projector.path)):
        return None
    index = plan.projector_gpu if plan.config.images == "gpu" else None
    gpu = None if index is None else rpc.all_devices(plan.config.workers)[index]
    limits = plan.projector.most_tokens, target.layout.batch
    with reporter.task("Loading its projector"):
        projector = Projector(path, target.model, gpu, plan.machine.threads, *limits)
    return resources.enter_context(closing(projector))


@dataclass
class DraftLoader:
    """A spec builds its drafter through this `DrafterHost`. `resources` will free it."""

    plan: LoadPlan
    target: Context
    calibration: CalibrationStore
    reporter: Reporter
    resources: ExitStack
    pool: ThreadPool
    head_weights: Model | None = None
    """These have been loaded already."""

    @property
    def vocabulary(self) -> Vocabulary:
        return self.target.model.vocabulary

    @property
    def has_images(self) -> bool:
        return self.plan.reads_images

    def open_model(self, model: ModelInfo) -> Context:
        context = load_context(self.plan, model, self.reporter, self.resources, self.pool)
        if (capacity := context.capacity) < self.plan.config.ctx:
            self.reporter.notice(f"{model.name} drafts only in the first {capacity:,} tokens.")
        return context

    def open_head(self, head: ModelInfo, wiring: Wiring, *, is_inside: bool) -> HeadContext:
        plan, weights = self.plan, self.target.model
        if is_inside and not plan.drafters.has_inner_head:
            raise LocalspecError(
                f"{plan.target.name} was loaded without its {HEAD_TITLES[head.reference]} head.",
                f"Start the chat with --draft {head.reference}.",
            )
        with _advising(plan, is_draft=True):
            if self.head_weights:
                weights = self.head_weights
            elif not is_inside:
                weights = load_weights(plan, head, self.reporter, self.resources, with_head=True)
            layout = wiring.layout(self.target.layout)
            context = HeadContext(weights, wiring, layout, self.target, plan.machine.threads)
            self.resources.enter_context(closing(context))
            if subset := layout.subset:
                files = plan.target.files if subset.is_the_targets else head.files
                context.open_subsets(StoredLayer(*files.locate(subset.tensor)[1:]))
                if not context.subsets:
                    self.reporter.notice(
                        f"{head.name} has an unusual output layer, so it scores every token."
                    )
        self.pool.attach(context.handle)
        return context

    def cost_model(self, model: ModelInfo, decoder: Decoder) -> CostModel:
        return self.calibration.cost_model(model.files, decoder, as_drafter=True)


def load_weights(
    plan: LoadPlan, model: ModelInfo, reporter: Reporter, resources: ExitStack, *, with_head: bool
) -> Model:
    placement = plan.placement(model, is_head=with_head)
    mapped = is_mapped(model.files.shape.layers, placement, plan.machine_for(placement))
    with reporter.task(f"Loading {model.name}") as advance:
        weights = Model(
            model.files.shards,
            counting_head_layers(model, placement),
            name=model.name,
            mapped=mapped or not plan.config.fit,  # Only a map lets a model be paged.
            with_head=with_head,
            workers=plan.config.workers,
            advance=advance,
        )
    resources.enter_context(closing(weights))
    model.files.check_unchanged()  # The template and the plan came from its header.
    for file in plan.loras_of(model):
        weights.load_adapter(file.lora)
        file.check_unchanged()
    return weights


@contextmanager
def _advising(plan: LoadPlan, *, is_draft: bool) -> Iterator[None]:
    try:
        yield
    except AllocationError as error:
        raise AllocationError(error.cause, what_to_lower(plan, is_draft=is_draft)) from error
