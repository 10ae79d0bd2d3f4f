"""Loading a target, its draft models and its heads, as the plan laid them out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from localspec.engine.drafters.dflash import Dflash2Drafter, DflashDrafter
from localspec.engine.drafters.eagle import EagleDrafter
from localspec.engine.drafters.head import HeadDrafter
from localspec.engine.drafters.mtp import AssistantDrafter, LayeredMtpDrafter, MtpDrafter
from localspec.errors import AllocationError, LocalspecError
from localspec.models.checked import EAGLE3
from localspec.models.heads import HeadSpec, read_host_norms
from localspec.models.local import LocalModel
from localspec.plan.drafting import DraftModel
from localspec.plan.launch import Launch
from localspec.plan.verdicts import what_to_lower
from localspec.reporting import Reporter
from localspec.runtime.context import Context
from localspec.runtime.head import HeadContext, HeadSlot
from localspec.runtime.layout import Layout, outputs_for
from localspec.runtime.model import Model
from localspec.runtime.slot import Slot


class DraftCache(Protocol):
    """What a draft model or a head has read of one slot's text."""

    def rewind(self, length: int) -> None: ...

    def copy(self) -> Any:
        """It has a `size` in bytes."""

    def restore(self, saved: Any) -> None: ...


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    context: Context

    @property
    def slots(self) -> list[Slot]:
        return self.context.slots

    def close(self) -> None:
        self.context.close()
        self.model.close()


@dataclass(frozen=True)
class LoadedHead:
    slots: list[HeadDrafter]
    resources: ExitStack

    def close(self) -> None:
        self.resources.close()


class Loader:
    def __init__(self, launch: Launch, reporter: Reporter) -> None:
        drafting = launch.drafting
        self._files, self._settings, self._reporter = launch.target, launch.settings, reporter
        self._with_inner_head = drafting.is_on and any(d.is_inside for d in drafting.models)
        self.max_outputs = outputs_for(drafting.length)

    def target(self, *, drafted: bool = True) -> LoadedModel:
        """Without drafts, each slot has cells of its own, so that attention skips the others'."""
        return self._model(self._files, "target" if drafted else "plain")

    def draft(self, draft: DraftModel, target: LoadedModel) -> LoadedModel | LoadedHead:
        if draft.head:
            return self._head(draft.model, draft.head, target)
        loaded = self._model(draft.model, "draft")
        if (capacity := loaded.context.capacity) < self._settings.context:
            self._reporter.notice(
                f"{draft.model.name} drafts only in the first {capacity:,} tokens."
            )
        return loaded

    def _model(self, files: LocalModel, role: Literal["target", "plain", "draft"]) -> LoadedModel:
        settings, is_draft = self._settings, role == "draft"
        with self._allocating(is_draft=is_draft) as on_failure:
            with_head = self._with_inner_head and not is_draft
            model = self._weights(files, is_draft=is_draft, with_head=with_head)
            on_failure.callback(model.close)
            whole_cache = files.shape.can_branch and not model.has_state and not model.window
            layout = Layout.choose(
                min(settings.context, files.shape.context),
                settings.kv_type,
                self.max_outputs,
                on_gpu=model.on_gpu,
                branching=whole_cache and role == "target",
                snapshots=0 if is_draft else settings.snapshots,
                slots=settings.slots,
                # Separate windows would take more memory than was planned.
                together=role == "target" or (role == "plain" and bool(model.window)),
            )
            context = Context(model, layout, settings.threads)
            on_failure.pop_all()
        return LoadedModel(model, context)

    def _head(self, files: LocalModel, spec: HeadSpec, target: LoadedModel) -> LoadedHead:
        if spec.inside and not self._with_inner_head:
            raise LocalspecError(
                f"{self._files.name} was loaded without its MTP head.",
                "Start the chat with --draft mtp.",
            )
        with self._allocating(is_draft=True) as resources:
            model, layout = target.model, spec.wiring.layout(target.context.layout)
            if not spec.inside:
                model = self._weights(files, is_draft=True, with_head=True)
                resources.callback(model.close)
            head = HeadContext(model, spec.wiring, layout, target.context, self._settings.threads)
            resources.callback(head.close)
            first, *others = drafters = [_drafter(files, spec, slot) for slot in head.slots]
            with self._reporter.task(f"Warming up {files.name}") as advance:
                first.rehearse(advance)
            for drafter in others:
                drafter.share_costs(first)
            return LoadedHead(drafters, resources.pop_all())

    def _weights(self, files: LocalModel, *, is_draft: bool, with_head: bool) -> Model:
        settings = self._settings
        placement = settings.placement.for_draft if is_draft else settings.placement
        # The CPU's weights are packed as they are read, and a map would hold them twice.
        # But only a map lets a model that does not fit be paged.
        all_on_gpu = bool(settings.machine.gpus) and placement.is_whole(files.shape.layers)
        with self._reporter.task(f"Loading {files.name}") as advance:
            return Model(
                files.shards,
                placement,
                name=files.name,
                mapped=all_on_gpu or not settings.check_fit,
                with_head=with_head,
                advance=advance,
            )

    @contextmanager
    def _allocating(self, *, is_draft: bool) -> Iterator[ExitStack]:
        try:
            with ExitStack() as resources:
                yield resources
        except AllocationError as error:
            fix = what_to_lower(self._files.shape, self._settings, is_draft=is_draft)
            raise AllocationError(error.cause, fix) from error


def _drafter(files: LocalModel, spec: HeadSpec, head: HeadSlot) -> HeadDrafter:
    if spec.block:
        kind = Dflash2Drafter if spec.block.candidates else DflashDrafter
        return kind(files.name, head, spec.block)
    if spec.kind == EAGLE3:
        return EagleDrafter(files.name, head, read_host_norms(files))
    if spec.wiring.shares_cache:
        return AssistantDrafter(files.name, head)
    if spec.layers > 1:
        return LayeredMtpDrafter(files.name, head, spec.layers)
    return MtpDrafter(files.name, head)
