"""Putting a learned head in the place of a model's drafters, between its requests."""

from collections.abc import Sequence
from contextlib import ExitStack

import psutil

from localspec.drafters.kinds.eagle import EagleSpec
from localspec.errors import LocalspecError
from localspec.llm.llm import LLM
from localspec.models.gguf.local import open_model
from localspec.plan.learning import SpareMemory
from localspec.plan.memory.footprint import Footprint
from localspec.plan.planner import Planner
from localspec.reporting import Reporter
from localspec.store.learned import LearningProgress
from localspec.train.learning.background import Work, on_another_thread
from localspec.train.learning.student import Student


class LearnedSpec(EagleSpec):
    """Each head takes the place of the last in the meter and in the calibration."""

    @property
    def name(self) -> str:
        return "learned"

    @property
    def key(self) -> str:
        return f"learned {self.info.shape.width}"


class HeadInUse:
    def __init__(self, llm: LLM, student: Student) -> None:
        self._llm, self._student = llm, student
        self.number = 0
        """The head of this round drafts. With 0, the plan's drafters do."""
        self.gain: float | None = None

    def follow(
        self, progress: LearningProgress, others: Sequence[Footprint], reporter: Reporter
    ) -> Work[None]:
        """Draft with the head that has won. One that is damaged is passed over."""
        if not (verdict := progress.verdicts.get(self._student.rivals)) or not verdict.head:
            return
        if verdict.head != self.number and (spec := self._open(verdict.head, reporter)):
            plan, pair = self._student.plan, self._llm.pair
            needed = sum(others, Planner().footprint(plan.with_specs(spec)))
            if plan.config.fit and not needed.fits(plan.machine):
                raise LocalspecError("The learned head does not fit in memory.", "Lower --ctx.")
            with ExitStack() as resources:  # A large head takes seconds to read.
                head = yield from on_another_thread(lambda: pair.preload(spec, resources))
                self._llm.use_learned(head, reporter)
            self.number = verdict.head if pair.learned else 0
        if self.number in (0, verdict.head):
            self.gain = verdict.gain if self.number else None

    def forget(self) -> None:
        self.number, self.gain = 0, None

    def unload_if_forgotten(self, reporter: Reporter) -> None:
        if self._llm.pair.learned and not self.number:
            self._llm.use_learned(None, reporter)

    def spare_memory(self, others: Sequence[Footprint]) -> SpareMemory:
        plan, learned = self._student.plan, self._llm.pair.learned
        plan = plan.with_specs(learned) if learned else plan
        spare = SpareMemory.of(plan, sum(others, Planner().footprint(plan)))
        return spare._replace(ram=min(spare.ram, psutil.virtual_memory().available))

    def _open(self, number: int, reporter: Reporter) -> LearnedSpec | None:
        target = self._student.plan.target
        try:
            head = open_model(self._student.folder.head(number), as_draft=True)
            return LearnedSpec.read(head, target).checked(target)
        except LocalspecError as error:
            reporter.notice(f"Going on without the learned head. {error.cause}")
            return None
