"""--learn for one loaded model: it keeps replies, gives lessons while idle, and swaps heads in.

The target writes on the thread that steps it, one short batch at a time. PyTorch then trains in a
child process. The two never hold memory together, and either goes on from the disk after a kill.
"""

import logging
import shutil
import statistics
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import chain

import msgspec
import psutil
from filelock import FileLock, Timeout

from localspec.drafters.kinds.eagle import EagleSpec
from localspec.drafters.request import NONE
from localspec.drafters.resolve import DraftAccess
from localspec.engine.events import Statistics
from localspec.errors import LocalspecError, explained
from localspec.llm.llm import LLM
from localspec.llm.options import ModelOptions
from localspec.models.convert.eagle_config import EAGLE_TAPS
from localspec.models.gguf.digest import digest_of, digests_of
from localspec.models.gguf.local import open_model
from localspec.plan.learning import SpareMemory, has_mtp_head, head_to_start_from, teacher_plan
from localspec.plan.memory.footprint import Footprint
from localspec.plan.planner import Planner
from localspec.reporting import Reporter, counted, gain_text
from localspec.runtime.heap import return_free_pages
from localspec.runtime.layout import Wiring
from localspec.store.files import name_for
from localspec.store.home import home
from localspec.store.learned import Course, KeptReplies, KeptReply, LearningStatus, learned_folder
from localspec.train.data.features import Features, Rows, has_both_parts, row_type
from localspec.train.data.split import TeacherJob
from localspec.train.learning import syllabus
from localspec.train.learning.background import BackgroundProcess, Courtesy, is_on_battery
from localspec.train.learning.judge import LONGEST_COPY
from localspec.train.learning.order import LessonOrder
from localspec.train.learning.syllabus import Syllabus
from localspec.train.plan import choose_taps, require_torch
from localspec.train.stages.teacher import Teacher
from localspec.train.workspace import folder_size

QUIET_SECONDS = 1.0
"""Work begins only after so long, since an agent's next request follows its last at once."""
_BATCH_SECONDS = 0.25  # A request waits for the end of one.
_LOOK_SECONDS, _RETRY_SECONDS = 0.2, 30.0
_MOST_DISK, _SHARE_OF_FREE_DISK = 10e9, 0.25
_SHARE_WORTH_A_LESSON = 0.3  # of the text that was wanted for it
_LESSON = "localspec.train.learning.lesson"
_log = logging.getLogger(__name__)

_Work = Generator[float, None, None]
"""This yields after each short piece of work, with the seconds until the next is due."""


def with_learning(options: ModelOptions) -> ModelOptions:
    require_torch("--learn")
    if options.drafts.values == [NONE] or options.drafts.length == 0:
        raise LocalspecError("--learn trains a drafter, and drafting is off.", "Leave one out.")
    return replace(options, config=options.config.with_flags(learn=True), learner=IdleLearner)


class LearnedSpec(EagleSpec):
    """Each head takes the place of the last in the meter and in the calibration."""

    @property
    def name(self) -> str:
        return "learned"

    @property
    def key(self) -> str:
        return f"learned {self.info.shape.width}"


class _Notices(Reporter):
    """Idle work must not draw over a prompt or a meter, so its notices wait to be taken."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: list[str] = []

    def notice(self, message: str, *, command: str | None = None) -> None:
        self.waiting.append(message)


class IdleLearner:
    """This is the `Learner` of `llm/learner.py`."""

    def __init__(self, llm: LLM, reporter: Reporter) -> None:
        self._llm, self._pair, self._notices = llm, llm.pair, _Notices()
        self._plan = plan = replace(llm.pair.plan, drafters=llm.pair.drafters)
        weights = digest_of(llm.pair.target, reporter), digests_of(plan.loras, reporter)
        self._kept = KeptReplies(learned_folder() / name_for(ascii(weights)))
        self._kept.load()
        self._start = head_to_start_from(plan, DraftAccess.DISK, reporter)
        rivals = [spec.key for spec in plan.drafters.specs], self._start and self._start.key
        self._course = Course(self._kept.folder / name_for(ascii(rivals), 12))
        self._progress, self._head = self._course.progress(), 0
        self._width = EAGLE_TAPS * plan.target.shape.width
        self._lock, self._courtesy = threading.Lock(), Courtesy(plan.machine.threads)
        self._work: _Work | None = None
        self._process: BackgroundProcess | None = None
        self._others: Sequence[Footprint] = ()
        self._quiet_at = self._due = self._next_look = 0.0
        self._activity, self._has_news, self._keeps = "waiting", True, True
        self._obstacle = self._why_no_head()
        if self._obstacle:
            reporter.notice(f"Only lookup learns, and no head is trained. {self._obstacle}")
        self._recall()
        if self._kept.model and not self._obstacle:
            self._use(self._progress.head, reporter)

    @property
    def status(self) -> LearningStatus:
        return LearningStatus(
            replies=len(self._kept.replies),
            lessons=self._progress.lessons,
            gain=self._progress.gain if self._head else None,
            activity=f"not training. {self._obstacle}" if self._obstacle else self._activity,
        )

    @property
    def holds_memory(self) -> bool:
        return self._work is not None

    def take_notices(self) -> list[str]:
        taken, self._notices.waiting = self._notices.waiting, []
        return taken

    def keep(
        self, statistics: Statistics, prompt: Sequence[int], reply: Sequence[int], salt: str
    ) -> None:
        self._notice_deletion()
        self._pair.lookup_texts.history.add(prompt, reply, salt)
        kept = KeptReply(
            time=max([time.time_ns(), *(it.time + 1 for it in self._kept.replies[-1:])]),
            salt=salt,
            prompt=(prompt := syllabus.shortened(prompt)),
            held_out=syllabus.is_held_out(prompt, self._kept.replies),
            reply=list(reply),
            speedup=None if self._pair.learned else statistics.estimated_speedup,
        )
        try:
            self._kept.add(kept, self._pair.target.name)
            self._has_news = self._keeps = True
        except OSError as error:
            if self._keeps:
                self._notices.notice(f"Replies are not being kept. {explained(error)}")
            self._keeps = False

    def pause(self) -> None:
        with self._lock:
            self._quiet_at = time.monotonic() + QUIET_SECONDS
            if self._process:
                self._process.set_suspended(True)

    def tidy(self) -> None:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            self._notice_deletion()
        if self._pair.learned and not self._head:
            self._use(0, self._notices)

    def work(self, others: Sequence[Footprint] = ()) -> bool:
        if (now := time.monotonic()) < max(self._quiet_at, self._due):
            return False
        if not self._work and self._has_news and not self._obstacle:
            self._has_news, self._others, self._work = False, others, self._lesson()
        if not self._work:
            return False
        try:
            if is_on_battery():
                self.release()
                self._activity, self._due = "waiting for mains power", now + _RETRY_SECONDS
            elif (rest := next(self._work, None)) is None:
                self._work = None
            else:
                self._due = time.monotonic() + rest
                return not rest
        except Exception as error:  # The replies go on, whatever happens to a lesson.
            _log.debug("A lesson failed.", exc_info=True)
            self._work = None
            if not self._notice_deletion():
                self._obstacle = str(explained(error))
                self._notices.notice(f"Training has stopped. {self._obstacle}")
        return False

    def release(self) -> None:
        if work := self._work:
            self._work, self._has_news, self._activity = None, True, "waiting"
            with suppress(OSError):  # Replies that cannot be stored are written again.
                work.close()

    def _why_no_head(self) -> str | None:
        plan = self._plan
        if has_mtp_head(plan):
            return f"One user's replies cannot beat the MTP head of {plan.target.name}."
        if not plan.drafters.is_on:
            return "Drafting is off."
        if plan.machine.has_workers:
            return "A model on --rpc workers has no room for that."
        try:
            self._wiring = (
                self._start.wiring if self._start else Wiring(choose_taps(self._pair.target))
            )
        except LocalspecError as error:
            return error.cause
        return None

    def _recall(self) -> None:
        """Lookup's history is what the disk holds, and so loses what was deleted there."""
        history, size = self._pair.lookup_texts.history, self._pair.vocabulary.size
        self._kept.replies = [it for it in self._kept.replies if max(it.prompt + it.reply) < size]
        history.replace_with((it.prompt, it.reply, it.salt) for it in self._kept.replies)

    def _notice_deletion(self) -> bool:
        """A reply may be under way, so the head itself goes only at the next `tidy`."""
        if not self._kept.were_deleted:
            return False
        self.release()
        shutil.rmtree(self._course.folder, ignore_errors=True)  # A lesson may have added to it.
        for folder in (self._kept.folder, learned_folder()):
            with suppress(OSError):
                folder.rmdir()
        self._kept, self._head = KeptReplies(self._kept.folder), 0
        self._progress, self._obstacle = self._course.progress(), self._why_no_head()
        self._has_news = True
        self._recall()
        self._notices.notice("What was learned has been deleted, so learning begins again.")
        return True

    def _use(self, lesson: int, reporter: Reporter) -> None:
        """Draft with that lesson's head, or for 0 with what there was before any."""
        plan, spec = self._plan, None
        try:
            if lesson:
                head = open_model(self._course.head(lesson), as_draft=True)
                spec = LearnedSpec.read(head, plan.target).checked(plan.target)
                with_head = sum(self._others, Planner().footprint(plan.with_specs(spec)))
                if plan.config.fit and not with_head.fits(plan.machine):
                    self._obstacle = "The learned head does not fit in memory. Lower --ctx."
                    raise LocalspecError(self._obstacle, "")
        except LocalspecError as error:
            reporter.notice(f"Going on without the learned head. {error.cause}")
            spec = None
        if spec or self._pair.learned:
            self._llm.use_learned(spec, reporter)
        self._head = lesson if self._pair.learned else 0

    def _lesson(self) -> _Work:
        replies = list(self._kept.replies)
        if syllabus.replies_lacking(replies):
            self._activity = "waiting for more replies"
            return
        path = home() / "locks" / f"learning-{self._kept.folder.name}.lock"
        try:
            lock = FileLock(path, thread_local=False).acquire(blocking=False)
        except Timeout:
            self._activity, self._has_news = "another localspec is training", True
            self._due = time.monotonic() + _RETRY_SECONDS
            return
        with lock:
            self._take_result()  # That other process may have left one.
            yield 0
            if syllabus.has_news(replies, self._progress):
                wanted = Syllabus(replies, self._most_rows())
                yield 0
                if (yield from self._write(wanted)):
                    yield from self._train(self._order(replies, wanted))
                    self._take_result()
                    self._has_news = True
            self._activity = "up to date"

    def _write(self, wanted: Syllabus) -> Generator[float, None, bool]:
        """Have the target write the features, and say whether they are worth a lesson."""
        features = Features(self._course.folder, self._width)
        most_bytes = wanted.most_rows * features.row_type.itemsize
        done = syllabus.share_written(features.samples, self._progress)

        def store(job: TeacherJob, rows: Rows, first: int) -> None:
            nonlocal done
            features.add(rows, first, job.number, 0.0, held_out=job.held_out)
            done = syllabus.share_written(features.samples, self._progress)

        def jobs() -> Iterator[TeacherJob]:
            for job in wanted.jobs(features.samples):
                if not job.held_out and (done >= 1 or features.size >= most_bytes):
                    return
                yield job

        if first := next(rest := jobs(), None):
            with ExitStack() as resources:
                teacher = yield from self._teacher(wanted.context, resources)
                batches = teacher.work(chain([first], rest), store)
                started = time.monotonic()
                for _ in resources.enter_context(closing(batches)):
                    self._activity = f"writing replies for a lesson, {min(done, 1):.0%}"
                    yield self._courtesy.rest_after(time.monotonic() - started)
                    started = time.monotonic()
            return_free_pages()
        is_enough = done >= _SHARE_WORTH_A_LESSON or (done and features.size >= most_bytes)
        return bool(is_enough) and has_both_parts(features.samples)

    def _teacher(self, context: int, resources: ExitStack) -> Generator[float, None, Teacher]:
        """Clearing a context's memory may take a second, so another thread makes it."""
        row_bytes = row_type(self._width).itemsize + 4 * self._width  # with the tap's log
        if not (plan := teacher_plan(self._plan, context, row_bytes, self._spare_memory())):
            cause = "Too little memory is spare beside the model."
            raise LocalspecError(cause, "Lower --ctx, or choose a smaller quant.")
        with ThreadPoolExecutor(1) as thread:
            made = thread.submit(
                lambda: resources.enter_context(closing(self._pair.second_context(plan)))
            )
            while wait([made], _BATCH_SECONDS / 10).not_done:
                yield 0
        return Teacher(self._llm, self._wiring, made.result(), _BATCH_SECONDS)

    def _train(self, order: LessonOrder) -> _Work:
        process = BackgroundProcess(_LESSON, msgspec.msgpack.encode(order))
        try:
            while (status := process.status) is None:
                with self._lock:  # A request may have come just now.
                    self._process = process
                    process.set_suspended(time.monotonic() < self._quiet_at)
                done = line if (line := process.last_line).endswith("%") else "0%"
                self._activity = f"training, {done}"
                yield _LOOK_SECONDS / 2
        finally:
            with self._lock:
                self._process = None
            process.close()
        if status:
            cause = process.last_line if status == 1 else f"Its process ended with status {status}."
            raise LocalspecError(cause, "It is tried again when the model next loads.")

    def _take_result(self) -> None:
        before, self._progress = self._progress, self._course.progress()
        if self._progress.head != before.head:
            self._use(self._progress.head, self._notices)
            self._course.remove_heads_besides(self._progress.head)
            if gain := self.status.gain:
                replies = counted(len(self._kept.replies), "reply", "replies")
                name = self._pair.target.name
                self._notices.notice(f"{name} has a new head, from {replies}: {gain_text(gain)}.")

    def _spare_memory(self) -> SpareMemory:
        plan = self._plan.with_specs(self._pair.learned) if self._pair.learned else self._plan
        spare = SpareMemory.of(plan, sum(self._others, Planner().footprint(plan)))
        return spare._replace(ram=min(spare.ram, psutil.virtual_memory().available))

    def _most_rows(self) -> int:
        disk = shutil.disk_usage(self._kept.folder).free + folder_size(self._course.folder)
        return int(min(_MOST_DISK, _SHARE_OF_FREE_DISK * disk) / row_type(self._width).itemsize)

    def _order(self, replies: Sequence[KeptReply], wanted: Syllabus) -> LessonOrder:
        plan, pair, start = self._plan, self._pair, self._start
        costs = pair.engine.policy.costs
        assert costs, "something drafts"
        seconds = [
            costs.seconds(1 + tokens, wanted.context // 2) for tokens in range(LONGEST_COPY + 1)
        ]
        speedups = [it.speedup for it in replies if it.speedup][-10 * syllabus.JUDGED_REPLIES :]
        has_rival = any(spec is not start for spec in plan.drafters.specs)
        return LessonOrder(
            course=str(self._course.folder),
            target=str(pair.target.shards[0]),
            taps=self._wiring.layers,
            start=str(start.info.files.shards[0]) if start else None,
            drafts_with_start=start in plan.drafters.specs,
            head=self._head,
            has_lookup=plan.drafters.lookup,
            rival_speedup=statistics.geometric_mean(speedups) if has_rival and speedups else 1.0,
            step_costs=[each / seconds[0] for each in seconds],
            spare=self._spare_memory(),
            threads=plan.machine.threads,
            context=wanted.context,
            most_rows=wanted.most_rows,
            sources=wanted.sources,
            newest=replies[-1].time,
        )
