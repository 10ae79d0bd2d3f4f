"""A round of training, as the model's own process sees it.

The target first writes features, on the thread that steps it and one short batch at a time. PyTorch
then trains in a child process. The two never hold memory together, and either goes on from the disk
after a kill.
"""

import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain

import msgspec

from localspec.errors import LocalspecError
from localspec.llm.llm import LLM
from localspec.models.convert.eagle_config import EAGLE_TAPS
from localspec.plan.learning import SpareMemory, teacher_plan
from localspec.runtime.heap import return_free_pages
from localspec.store.learned import KeptReply, LearningProgress, head_folders
from localspec.train.data.features import Features, Rows, erase_features, has_both_parts, row_type
from localspec.train.data.split import TeacherJob, repeat_of, source_of
from localspec.train.learning import dataset
from localspec.train.learning.background import BackgroundProcess, Throttle, Work, on_another_thread
from localspec.train.learning.dataset import Dataset
from localspec.train.learning.replay import LONGEST_DRAFT
from localspec.train.learning.round_spec import RoundSpec
from localspec.train.learning.student import Student
from localspec.train.stages.teacher import Teacher
from localspec.train.workspace import folder_size

_BATCH_SECONDS = 0.25  # A request waits for the end of one.
_LOOK_SECONDS = 0.1
_MOST_DISK, _SHARE_OF_FREE_DISK = 10e9, 0.25  # for the features of all models
_SHARE_WORTH_A_ROUND = 0.3  # of the text that was wanted for it
_CHILD = "localspec.train.learning.training_round"


class Rounds:
    def __init__(
        self, llm: LLM, student: Student, on_invented: Callable[[list[int], list[int], str], None]
    ) -> None:
        """`on_invented` gets the prompt, the reply and the cache salt of each further reply."""
        self._llm, self._student, self._on_invented = llm, student, on_invented
        self._width = EAGLE_TAPS * student.plan.target.shape.width
        self._row_bytes = row_type(self._width).itemsize
        self._lock, self._throttle = threading.Lock(), Throttle(student.plan.machine.threads)
        self._process: BackgroundProcess | None = None
        self.paused_until = 0.0
        self.activity = "waiting"

    def pause_until(self, moment: float) -> None:
        """Any thread may call this. The child goes on only once `run` does."""
        with self._lock:
            self.paused_until = moment
            if self._process:
                self._process.set_suspended(True)

    def run(
        self,
        replies: Sequence[KeptReply],
        progress: LearningProgress,
        head: int,
        spare: SpareMemory,
    ) -> Work[bool]:
        """Say whether there was enough to train on. The result is in the folder's progress."""
        most_rows = yield from on_another_thread(self._make_room)
        data = Dataset(replies, most_rows, self._student.rivals)
        yield 0
        features = Features(self._student.folder.path, self._width)
        done = yield from self._write(features, data, progress, spare)
        is_unjudged = progress.rounds and self._student.rivals not in progress.verdicts
        is_due = done >= _SHARE_WORTH_A_ROUND or data.is_full(features) or is_unjudged
        if not (is_due and has_both_parts(features.samples)):
            return False
        yield from self._train(self._spec(data, head, spare, newest=replies[-1].time))
        return True

    def _make_room(self) -> int:
        """Return how many rows may be stored. Other heads' features go, the oldest first."""
        own = self._student.folder.path
        sizes = {it.path: folder_size(it.path) for it in head_folders()}
        disk = shutil.disk_usage(own.parent).free + sum(sizes.values())
        most = min(_MOST_DISK, _SHARE_OF_FREE_DISK * disk)
        total = sum(sizes.values()) + dataset.MOST_NEW_TOKENS * self._row_bytes
        for path, size in sizes.items():
            if path != own and total > most:
                erase_features(path)
                total -= size
        return int(most / self._row_bytes)

    def _write(
        self, features: Features, data: Dataset, progress: LearningProgress, spare: SpareMemory
    ) -> Work[float]:
        """Have the target write features, and return how much of a round's text there is."""
        done = dataset.share_written(features.samples, progress)

        def store(job: TeacherJob, rows: Rows, first: int) -> None:
            nonlocal done
            if not data.is_full(features):
                features.add(rows, first, job.number, 0.0, held_out=job.held_out)
                done = dataset.share_written(features.samples, progress)
                if repeat_of(job.number):
                    tokens, salt = rows["token"].tolist(), data.salts[source_of(job.number)]
                    self._on_invented(tokens[:first], tokens[first:], salt)

        def jobs() -> Iterator[TeacherJob]:
            for job in data.jobs(features.samples, self._llm.vocabulary.ends_reply):
                if data.is_full(features) or (done >= 1 and not job.held_out):
                    return
                yield job

        if first := next(rest := jobs(), None):
            with ExitStack() as resources:
                teacher = yield from self._teacher(data.context, spare, resources)
                batches = teacher.work(chain([first], rest), store)
                started = time.monotonic()
                for _ in resources.enter_context(closing(batches)):
                    self.activity = f"writing replies to train on, {min(done, 1):.0%}"
                    yield self._throttle.rest_after(time.monotonic() - started)
                    started = time.monotonic()
            return_free_pages()
        return done

    def _teacher(self, cells: int, spare: SpareMemory, resources: ExitStack) -> Work[Teacher]:
        row_bytes = self._row_bytes + 4 * self._width  # with the tap's log
        if not (plan := teacher_plan(self._student.plan, cells, row_bytes, spare)):
            cause = "Too little memory is spare beside the model."
            raise LocalspecError(cause, "Lower --ctx, or choose a smaller quant.")
        context = yield from on_another_thread(  # Clearing its memory may take a second.
            lambda: resources.enter_context(closing(self._llm.pair.second_context(plan)))
        )
        return Teacher(self._llm, self._student.wiring, context, _BATCH_SECONDS)

    def _train(self, spec: RoundSpec) -> Work[None]:
        process = BackgroundProcess(_CHILD, msgspec.msgpack.encode(spec))
        try:
            while (status := process.status) is None:
                with self._lock:  # A request may have come just now.
                    self._process = process
                    process.set_suspended(time.monotonic() < self.paused_until)
                done = line if (line := process.last_line).endswith("%") else "0%"
                self.activity = f"training, {done}"
                yield _LOOK_SECONDS
        finally:
            with self._lock:
                self._process = None
            process.close()
        if status:
            cause = process.last_line if status == 1 else f"Its process ended with status {status}."
            raise LocalspecError(cause, "It is tried again when the model next loads.")

    def _spec(self, data: Dataset, head: int, spare: SpareMemory, *, newest: int) -> RoundSpec:
        student, costs = self._student, self._llm.pair.engine.policy.costs
        plan, start = student.plan, student.start
        assert costs, "something drafts"
        seconds = [costs.seconds(1 + size, data.context // 2) for size in range(LONGEST_DRAFT + 1)]
        can_replay = all(spec is start for spec in plan.drafters.specs)
        return RoundSpec(
            folder=str(student.folder.path),
            target=str(plan.target.files.shards[0]),
            taps=student.wiring.layers,
            start=str(start.info.files.shards[0]) if start else None,
            rivals=student.rivals,
            drafts_with_start=start in plan.drafters.specs,
            has_lookup=plan.drafters.lookup,
            speedups=None if can_replay else data.speedups,
            head=head,
            step_costs=[each / seconds[0] for each in seconds],
            spare=spare,
            threads=plan.machine.threads,
            context=data.context,
            most_rows=data.most_rows,
            sources=data.sources,
            newest=newest,
        )
