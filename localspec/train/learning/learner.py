"""--learn for one loaded model: it keeps its owner's replies, and decides when a round may run."""

import logging
import math
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from filelock import FileLock, Timeout

from localspec.drafters.request import NONE
from localspec.engine.events import Statistics
from localspec.engine.spec_decode.drafter import LEAD_IN
from localspec.errors import LocalspecError, explained
from localspec.llm.llm import LLM
from localspec.llm.options import ModelOptions
from localspec.models.gguf.digest import digest_of, digests_of
from localspec.plan.memory.footprint import Footprint
from localspec.reporting import Reporter, counted, gain_text
from localspec.store.files import name_for
from localspec.store.home import home
from localspec.store.learned import (
    MOST_INVENTED_KEPT,
    KeptReplies,
    KeptReply,
    LearningStatus,
    learned_folder,
)
from localspec.train.learning import dataset
from localspec.train.learning.background import Work, is_on_battery
from localspec.train.learning.head_in_use import HeadInUse
from localspec.train.learning.rounds import Rounds
from localspec.train.learning.student import Student
from localspec.train.plan import require_torch

QUIET_SECONDS = 1.0
"""Work begins only after so long, since an agent's next request follows its last at once."""
_LOOK_SECONDS, _RETRY_SECONDS = 0.2, 30.0
_log = logging.getLogger(__name__)


def with_learning(options: ModelOptions) -> ModelOptions:
    require_torch("--learn")
    if options.drafts.values == [NONE] or options.drafts.length == 0:
        raise LocalspecError("--learn trains a drafter, and drafting is off.", "Leave one out.")
    return replace(options, config=options.config.with_flags(learn=True), learner=IdleLearner)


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
        self._pair, self._notices = llm.pair, _Notices()
        weights = digest_of(llm.pair.target, reporter), digests_of(llm.pair.plan.loras, reporter)
        self._kept = KeptReplies(learned_folder() / name_for(ascii(weights)))
        self._student = student = Student.of(llm.pair, self._kept.folder, reporter)
        self._kept.require_readable()
        self._kept.load()
        self._head, self._rounds = (
            HeadInUse(llm, student),
            Rounds(llm, student, self._keep_invented),
        )
        self._progress, self._obstacle = student.folder.progress(), student.obstacle
        self._work: Work[None] | None = None
        self._due = self._next_look = 0.0
        self._has_news = self._keeps = True
        self._recall()
        if self._obstacle:
            reporter.notice(f"Only lookup learns, and no head is trained. {self._obstacle}")
            return
        try:
            for _ in self._head.follow(self._progress, (), reporter):
                pass
        except LocalspecError as error:
            self._obstacle = str(error)
            reporter.notice(f"Training has stopped. {error}")

    @property
    def status(self) -> LearningStatus:
        obstacle = self._obstacle
        return LearningStatus(
            replies=len(self._kept.replies),
            rounds=self._progress.rounds,
            gain=self._head.gain,
            activity=f"not training. {obstacle}" if obstacle else self._rounds.activity,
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
        speedup = None if self._pair.learned else statistics.estimated_speedup
        kept = KeptReply(
            time=self._kept.next_time,
            salt=salt,
            prompt=(prompt := dataset.shortened(prompt)),
            held_out=dataset.is_held_out(prompt, self._kept.replies),
            reply=list(reply),
            speedups={self._student.rivals: speedup} if speedup else {},
        )
        try:
            self._kept.add(kept, self._pair.target.name)
            self._has_news = self._keeps = True
        except OSError as error:
            if self._keeps:
                self._notices.notice(f"Replies are not being kept. {explained(error)}")
            self._keeps = False

    def pause(self) -> None:
        self._rounds.pause_until(time.monotonic() + QUIET_SECONDS)

    def tidy(self) -> None:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            self._notice_deletion()
        self._head.unload_if_forgotten(self._notices)

    def work(self, others: Sequence[Footprint] = ()) -> float:
        if (now := time.monotonic()) < (due := max(self._due, self._rounds.paused_until)):
            return due - now
        if not self._work and self._has_news and not self._obstacle:
            self._has_news, self._work = False, self._round(others)
        if not self._work:
            return math.inf
        try:
            if is_on_battery():
                self.release()
                self._wait_for("mains power")
            elif (rest := next(self._work, None)) is None:
                self._work = None
            else:
                self._due = time.monotonic() + rest
                return rest
        except Exception as error:  # The replies go on, whatever happens to a round.
            _log.debug("A round of training failed.", exc_info=True)
            self._work, self._due = None, now
            if not self._notice_deletion():
                self._obstacle = str(explained(error))
                self._notices.notice(f"Training has stopped. {self._obstacle}")
        return 0

    def release(self) -> None:
        if work := self._work:
            self._work, self._has_news, self._rounds.activity = None, True, "waiting"
            with suppress(OSError):  # Replies that cannot be stored are written again.
                work.close()

    def _keep_invented(self, prompt: list[int], reply: list[int], salt: str) -> None:
        """Lookup gains from these too, but they must not push the user's own out of its history."""
        history, now = self._pair.lookup_texts.history, self._invented.next_time
        if len(history) < MOST_INVENTED_KEPT and not self._kept.were_deleted:
            history.add(prompt := prompt[-LEAD_IN:], reply, salt)
            kept = KeptReply(time=now, salt=salt, prompt=prompt, reply=reply, held_out=False)
            self._invented.add(kept, self._pair.target.name)

    def _round(self, others: Sequence[Footprint]) -> Work[None]:
        replies = list(self._kept.replies)
        if dataset.replies_lacking(replies):
            self._rounds.activity = "waiting for more replies"
            return
        try:
            lock = FileLock(home() / "locks" / "learning.lock", thread_local=False)
            held = lock.acquire(blocking=False)
        except Timeout:
            self._wait_for("another localspec, which is training")
            return
        with held:
            yield from self._take_result(others)  # That other process may have left one.
            if dataset.has_news(replies, self._progress, self._student.rivals):
                spare = self._head.spare_memory(others)
                if (yield from self._rounds.run(replies, self._progress, self._head.number, spare)):
                    yield from self._take_result(others)
                    self._has_news = True
            self._rounds.activity = "up to date"

    def _take_result(self, others: Sequence[Footprint]) -> Work[None]:
        self._progress, before = self._student.folder.progress(), self._head.number
        yield from self._head.follow(self._progress, others, self._notices)
        self._student.folder.remove_heads_besides(self._progress)
        if self._head.number != before and (gain := self._head.gain):
            replies = counted(len(self._kept.replies), "reply", "replies")
            name = self._pair.target.name
            self._notices.notice(f"{name} has a new head, from {replies}: {gain_text(gain)}.")

    def _wait_for(self, what: str) -> None:
        self._rounds.activity, self._has_news = f"waiting for {what}", True
        self._due = time.monotonic() + _RETRY_SECONDS

    def _recall(self) -> None:
        """Lookup's history is what the disk holds, and so loses what was deleted there."""
        history, size = self._pair.lookup_texts.history, self._pair.vocabulary.size
        self._invented = KeptReplies(self._kept.folder, invented=True)
        self._invented.load()
        for kept in (self._invented, self._kept):
            kept.replies = [it for it in kept.replies if max(it.prompt + it.reply) < size]
        replies = self._invented.replies + self._kept.replies
        history.replace_with((it.prompt, it.reply, it.salt) for it in replies)

    def _notice_deletion(self) -> bool:
        """A reply may be under way, so the head itself goes only at the next `tidy`."""
        if not self._kept.were_deleted:
            return False
        self.release()
        shutil.rmtree(self._student.folder.path, ignore_errors=True)  # A round may have added some.
        for folder in (self._kept.folder, learned_folder()):
            with suppress(OSError):
                folder.rmdir()
        self._kept, self._has_news = KeptReplies(self._kept.folder), True
        self._progress, self._obstacle = self._student.folder.progress(), self._student.obstacle
        self._head.forget()
        self._recall()
        self._notices.notice("What was learned has been deleted, so learning begins again.")
        return True
