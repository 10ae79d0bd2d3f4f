"""One lesson, in a process of its own: train on, and keep the head if it beats the one in use."""

import sys
from pathlib import Path

import msgspec

from localspec.drafters.head_spec import call_cost
from localspec.drafters.history import ReplyHistory
from localspec.errors import LocalspecError, explained
from localspec.models.convert.eagle_config import EAGLE_TAPS
from localspec.models.gguf.local import LocalModel, open_model
from localspec.models.info import ModelInfo
from localspec.plan.hardware.machine import Machine
from localspec.reporting import Reporter, format_memory
from localspec.store.files import remove_scratch, replacing
from localspec.store.learned import Course, LearningProgress
from localspec.train.data.features import Features, rows_used
from localspec.train.data.split import repeat_of, source_of
from localspec.train.head.dimensions import Design, trainable_designs
from localspec.train.head.export import export_head
from localspec.train.head.initialize import tables_for, write_initial_head
from localspec.train.head.network import Network
from localspec.train.learning.judge import Runs, replayed_speedup, runs_of
from localspec.train.learning.order import LessonOrder
from localspec.train.learning.syllabus import JUDGED_REPLIES, old_and_new
from localspec.train.optim.device import TorchDevice, choose_device
from localspec.train.optim.journal import Journal, place_in
from localspec.train.optim.trainer import Trainer
from localspec.train.plan import designs_for
from localspec.train.stages.agenda import within
from localspec.train.stages.optimize import lookup_hits

_PASSES = 8  # A lesson reads so many times as much as is new. Half of that is older text.
_DESIGN_SECONDS, _LONGEST_STEP = 1800, 30
_FEWEST_TOKENS = 4096  # that a head scores. A few replies hold fewer than the next will need.
_CLEAR_GAIN = 1.005
_KEPT_SHARE = 0.7  # of a full disk


class Lesson:
    def __init__(self, order: LessonOrder) -> None:
        self._order, self._course = order, Course(Path(order.course))
        self._target, self._before = open_model(Path(order.target)), self._course.progress()
        self._features = Features(self._course.folder, EAGLE_TAPS * self._target.shape.width)
        self._published = open_model(Path(order.start), as_draft=True) if order.start else None
        self._held_out = self._features.part(held_out=True)[-JUDGED_REPLIES:]
        self._device, self._design = self._choose_device()

    def run(self) -> None:
        remove_scratch(self._course.folder)
        with self._device.in_use():
            start = self._published or self._own_start()
            network = Network.reading(self._features, start, self._target)
            self._train(network)
            progress = self._judged(start, network)
        self._make_room()
        self._course.note(msgspec.structs.replace(progress, samples=len(self._features.samples)))

    def _choose_device(self) -> tuple[TorchDevice, Design]:
        """Take the GPU if the head can be trained within what the plan leaves of it."""
        order, begun = self._order, self._published or self._stored_start()
        designs = [Design.of_head(begun)] if begun else designs_for(self._target)
        machine = Machine((), order.spare.ram, order.threads)
        needs = {design: design.training_bytes(order.context) for design in designs}
        for wanted in (None, "cpu") if min(needs.values()) <= order.spare.device else ("cpu",):
            device = choose_device(wanted, machine, Reporter())
            free = min(device.free, order.spare.ram if wanted else order.spare.device)
            for design in trainable_designs(designs, device.speed * _DESIGN_SECONDS):
                if design.step_operations > _LONGEST_STEP * device.speed:
                    cause = f"A step of training would take PyTorch over {_LONGEST_STEP} s here."
                    raise LocalspecError(cause, "It needs a GPU with room, and a build for that.")
                if needs[design] <= free:
                    return device, design
        needed, spare = map(format_memory, (min(needs.values()), order.spare.ram))
        raise LocalspecError(f"It needs {needed} of RAM, and {spare} is spare.", "Lower --ctx.")

    def _stored_start(self) -> LocalModel | None:
        try:
            return open_model(self._course.start, as_draft=True)
        except LocalspecError:
            return None

    def _own_start(self) -> LocalModel:
        """The tokens that the head scores follow the replies, from lesson to lesson."""
        course, features, target = self._course, self._features, self._target
        if not self._stored_start():
            course.journal.unlink(missing_ok=True)
            with replacing(course.start, private=True) as scratch:
                wanted = target, self._design, self._order.taps, features
                most = self._design.vocabulary
                write_initial_head(scratch, *wanted, with_norms=True, fewest_tokens=most)
        start, path = open_model(course.start, as_draft=True), course.folder / "lesson.gguf"
        export_head(start, {}, path, tables=tables_for(features, start, target, _FEWEST_TOKENS))
        return open_model(path, as_draft=True)

    def _train(self, network: Network) -> None:
        old, new = old_and_new(self._features.samples, self._before)
        samples = old + new * max(1, round(len(old) / max(1, len(new))))
        steps = 1 + _PASSES * sum(sample.scored for sample in new) // network.design.batch_rows[0]
        journal, number = Journal(self._course.journal, network.arrays()), self._before.lessons + 1
        network.load_arrays(journal.arrays())
        trainer = Trainer(network, self._features, self._device, is_new=not self._published)
        lesson, taken = place_in(self._course.journal)
        for step in trainer.take_steps(samples, taken if lesson == number else 0, steps):
            journal.write(network.arrays(), number, step)
            print(f"{step / steps:.0%}", flush=True)

    def _judged(self, start: LocalModel, network: Network) -> LearningProgress:
        """All heads are replayed on the same replies, on which none of them has trained."""
        order, before, number = self._order, self._before, self._before.lessons + 1
        lookup = runs_of(lookup_hits(self._features, self._held_out, self._history()))
        lookup *= order.has_lookup

        def speedup(runs: Runs, design: Design) -> float:
            cost = call_cost(ModelInfo.read(self._target), own_bytes=design.bytes_read)
            return replayed_speedup(lookup, order.step_costs, runs, cost)

        def speedup_of(head: LocalModel) -> float:
            rival = Network.reading(self._features, head, self._target)
            return speedup(self._runs(rival), rival.design)

        new = speedup(runs := self._runs(network), network.design)
        first = max(replayed_speedup(lookup, order.step_costs), order.rival_speedup)
        if self._published and order.drafts_with_start:
            first = max(first, speedup_of(self._published))
        present = first
        if order.head:
            present = speedup_of(open_model(self._course.head(order.head), as_draft=True))
        if wins := new > _CLEAR_GAIN * max(present, first):
            export_head(start, network.arrays(), self._course.head(number))
        return LearningProgress(
            lessons=number,
            newest=order.newest,
            accepted=(accepted := float(runs.mean())),
            stalls=0 if accepted > _CLEAR_GAIN * before.accepted else before.stalls + 1,
            head=number if wins else order.head,
            gain=(new if wins else present) / first if wins or order.head else None,
        )

    def _runs(self, network: Network) -> Runs:
        trainer = Trainer(network, self._features, self._device, is_new=False)
        return trainer.runs(self._held_out)

    def _history(self) -> ReplyHistory:
        """Lookup would know the user's other replies, and none that were written for a lesson."""
        history = ReplyHistory()
        for sample in self._features.part(held_out=False):
            if not repeat_of(sample.job):
                tokens = self._features.read(sample)["token"].tolist()
                history.add(tokens[: sample.first], tokens[sample.first :])
        return history

    def _make_room(self) -> None:
        samples, most = self._features.samples, _KEPT_SHARE * self._order.most_rows
        if rows_used(samples) > (most + self._order.most_rows) / 2:
            current = [it for it in samples if source_of(it.job) in self._order.sources]
            self._features.keep_only(within(current, most), Reporter())


if __name__ == "__main__":
    try:
        Lesson(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=LessonOrder)).run()
    except Exception as error:
        sys.exit(" ".join(str(explained(error)).split()))
