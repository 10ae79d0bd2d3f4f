"""The one object that answers requests. `chat`, `serve`, `bench`, `train` and the API use it."""

import gc
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from typing import Self, cast

from localspec.engine.events import Cancelled, Events, Finished, Queued, RequestEvent
from localspec.errors import LocalspecError, NoModelError
from localspec.llm.caches.disk import DiskCache
from localspec.llm.lookup_texts import LookupTexts
from localspec.llm.options import ModelOptions
from localspec.llm.pair import Pair
from localspec.llm.reply_worker import ReplyJob, ReplyWorker
from localspec.messages.conversation import Message, Role
from localspec.models.names import WITH_MODELFILE, NamedModel
from localspec.models.projector import require_projector
from localspec.pipeline.processor import PreparedRequest, RequestProcessor
from localspec.pipeline.prompt import PromptBuilder, template_for
from localspec.pipeline.request import ChatRequest, TemplateFile
from localspec.plan.load_plan import LoadPlan
from localspec.plan.prepare import prepare
from localspec.reporting import Reporter
from localspec.runtime.heap import return_free_pages

_TEMPLATES_KEPT = 4  # of those that requests bring


class LLM(ReplyWorker):
    """Use it as a context manager.

    `generate` takes a request and yields its events. A server does the same in two parts: any
    thread may `processor.prepare` and `submit` a request, while one thread calls `step`.
    """

    def __init__(
        self,
        plan: LoadPlan,
        options: ModelOptions,
        reporter: Reporter,
        texts: LookupTexts | None = None,
        disk: DiskCache | None = None,
    ) -> None:
        """`texts` are what lookup knew when the same model was last loaded."""
        super().__init__(disk)
        self._reporter = reporter
        self._open(plan, options, texts or LookupTexts())

    @classmethod
    def of(cls, model: str | NamedModel, options: ModelOptions, reporter: Reporter) -> Self:
        """Fetch the model if need be, plan it, and load it."""
        return cls(prepare(model, options.drafts, options.config, reporter), options, reporter)

    def generate(self, request: ChatRequest, cancelled: Cancelled = lambda: False) -> Events:
        """Yield events, ending with `Finished`. `cancelled` is asked between batches.

        A request that cannot be served fails here, before any event. Replies that are in progress
        together share their batches, whichever of them is being read.
        """
        return self._events(self.processor.prepare(request), cancelled)

    def processor_with(
        self, template: TemplateFile | None, *, is_final: bool = False
    ) -> RequestProcessor:
        """Unless the template `is_final`, a request may bring another."""
        pair, target = self.pair, self.pair.target
        chat_template = template_for(target, pair.vocabulary, template, self._reporter)
        final = partial(self.processor_with, is_final=True)
        examples = [Message(cast("Role", role), text) for role, text in target.preset.messages]
        own = [Message("system", target.preset.system or ""), *examples]
        trusted = own if target.origin in WITH_MODELFILE else []
        return RequestProcessor(
            PromptBuilder(chat_template, pair.vocabulary, pair.projector, trusted),
            pair.vocabulary,
            pair.config.ctx,
            self.options.settings_for(target),
            finds_boundaries=pair.slots[0].needs_checkpoints,
            system=target.preset.system,
            examples=examples,
            with_template=None if is_final else lru_cache(_TEMPLATES_KEPT)(final),
        )

    def check_reasoning(self, level: str | None) -> None:
        """Fail now if the template cannot write a prompt, and say if it would ignore the level."""
        if warning := self.reasoning_warning(level):
            self._reporter.notice(warning)

    def reasoning_warning(self, level: str | None) -> str | None:
        (template := self.processor.prompts.template).check(level)
        if not level or template.obeys(level):
            return None
        switch = "reasoning levels" if template.obeys("on") else f"--reasoning {level}"
        return f"The chat template of {template.origin} has no switch for {switch}."

    def require_images(self) -> None:
        """A model that was loaded without its projector is loaded again."""
        if self.pair.projector:
            return
        if (config := self.options.config).images == "off":
            raise LocalspecError("--images off leaves no way to read one.", "Start without it.")
        if not config.mmproj:
            require_projector(self.pair.target, self._reporter)
        self.reload(images="on")

    def switch_drafts(self, values: Sequence[str], length: int | None) -> None:
        """A learned head is judged against the drafters that it replaces, so it goes with them."""
        self._end_learning()
        try:
            self.pair.switch(values, length)
        finally:
            self._begin_learning()

    def reload(self, model: NamedModel | None = None, **flags: object) -> None:
        """Take another model, or other load flags. If that fails, the old model comes back."""
        while self._running or self._waiting:
            self.step()
        texts, stamp = self.pair.lookup_texts, self.pair.target.stamp
        old_plan = replace(self.pair.plan, drafters=self.pair.drafters)
        old = replace(self.options, drafts=old_plan.drafters.request, recalibrate=False)
        new = old.for_another_model() if model else old
        new = replace(new, config=new.config.with_flags(**flags))
        self._resources.close()  # The old model goes first, to make room.
        gc.collect()
        return_free_pages()
        try:
            plan = prepare(
                model or old_plan.target.reference, new.drafts, new.config, self._reporter
            )
            self._open(plan, new, texts if plan.target.files.stamp == stamp else LookupTexts())
        except (Exception, KeyboardInterrupt):
            try:
                self._open(old_plan, old, texts)
            except (Exception, KeyboardInterrupt) as error:
                self.refuse_jobs()
                cause = f"{old_plan.target.name} did not load again."
                raise NoModelError(cause, "Start again. A chat goes on with --continue.") from error
            raise

    def _open(self, plan: LoadPlan, options: ModelOptions, texts: LookupTexts) -> None:
        self.options = options
        with ExitStack() as on_failure:
            on_failure.callback(self._resources.close)
            self._run_on(Pair(plan, self._reporter, texts, recalibrate=options.recalibrate))
            self.pair.add_corpus(options.corpus)
            self.processor = self.processor_with(options.template)
            self.check_reasoning(self.processor.settings({}).reasoning)
            self._resources.callback(self._end_learning)
            self._begin_learning()
            on_failure.pop_all()

    def _begin_learning(self) -> None:
        self.learner = self.options.learner(self, self._reporter) if self.options.learner else None

    def _end_learning(self) -> None:
        if learner := self.learner:
            self.learner = None
            learner.release()

    def _events(self, prepared: PreparedRequest, cancelled: Cancelled) -> Events:
        deliveries: deque[RequestEvent | Exception] = deque()
        self.submit(job := ReplyJob(prepared, deliveries.append))
        try:
            self._admit_waiting()
            while True:
                event = deliveries.popleft() if deliveries else Queued()
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, Finished):
                    break
                yield event
                if not deliveries:
                    job.cancelled = cancelled()
                    self.step()
        finally:
            job.cancelled = True
        if len(self.pair.slots) == 1:  # Beside others, its speed says nothing of the machine.
            self.pair.note_reply(event.statistics)
        yield event
