"""One round, in a process of its own: train on, and keep the head if it beats the one in use."""

import sys
from pathlib import Path

import msgspec

from localspec.errors import LocalspecError, explained
from localspec.models.convert.eagle_config import EAGLE_TAPS
from localspec.models.gguf.local import LocalModel, open_model
from localspec.plan.hardware.machine import Machine
from localspec.reporting import Reporter, format_memory
from localspec.store.files import remove_scratch, replacing
from localspec.store.learned import HeadFolder, LearningProgress
from localspec.train.data.features import Features, rows_used
from localspec.train.data.split import source_of
from localspec.train.head.dimensions import Design, trainable_designs
from localspec.train.head.export import export_head
from localspec.train.head.initialize import tables_for, write_initial_head
from localspec.train.head.network import Network
from localspec.train.learning.dataset import old_and_new
from localspec.train.learning.judge import Judge
from localspec.train.learning.round_spec import RoundSpec
from localspec.train.optim.device import TorchDevice, choose_device
from localspec.train.optim.journal import Journal, place_in
from localspec.train.optim.trainer import Trainer
from localspec.train.plan import designs_for
from localspec.train.stages.agenda import within

# A round reads so many times as much as is new, and half of that is older text. More passes would
# take the time that writing more text needs.
_PASSES, _FIRST_PASSES = 4, 8
_DESIGN_SECONDS, _LONGEST_STEP = 1800, 30
_FEWEST_TOKENS = 4096  # that a head scores. A few replies hold fewer than the next will need.
_RISE = 1.003  # A round that raises the acceptance by less has not helped.
_KEPT_SHARE = 0.7  # of a full disk


class TrainingRound:
    def __init__(self, spec: RoundSpec) -> None:
        self._spec, self._folder = spec, HeadFolder(Path(spec.folder))
        self._target, self._before = open_model(Path(spec.target)), self._folder.progress()
        self._features = Features(self._folder.path, EAGLE_TAPS * self._target.shape.width)
        self._published = open_model(Path(spec.start), as_draft=True) if spec.start else None
        self._number = self._before.rounds + 1
        self._device, self._design = self._choose_device()

    def run(self) -> None:
        remove_scratch(self._folder.path)
        with self._device.in_use():
            start = self._published or self._own_start()
            network = Network.reading(self._features, start, self._target)
            self._train(network)
            export_head(start, network.arrays(), self._folder.head(self._number))
            del network
            progress = self._judged()
        self._make_room()
        self._folder.note(msgspec.structs.replace(progress, samples=len(self._features.samples)))

    def _choose_device(self) -> tuple[TorchDevice, Design]:
        """Take the GPU if the head can be trained within what the plan leaves of it."""
        spec, begun = self._spec, self._published or self._stored_start()
        designs = [Design.of_head(begun)] if begun else designs_for(self._target)
        machine = Machine((), spec.spare.ram, spec.threads)
        needs = {design: design.training_bytes(spec.context) for design in designs}
        for wanted in (None, "cpu") if min(needs.values()) <= spec.spare.device else ("cpu",):
            device = choose_device(wanted, machine, Reporter())
            free = min(device.free, spec.spare.ram if wanted else spec.spare.device)
            for design in trainable_designs(designs, device.speed * _DESIGN_SECONDS):
                if design.step_operations > _LONGEST_STEP * device.speed:
                    cause = f"A step of training would take PyTorch over {_LONGEST_STEP} s here."
                    raise LocalspecError(cause, "It needs a GPU with room, and a build for that.")
                if needs[design] <= free:
                    return device, design
        needed, spare = map(format_memory, (min(needs.values()), spec.spare.ram))
        raise LocalspecError(f"It needs {needed} of RAM, and {spare} is spare.", "Lower --ctx.")

    def _stored_start(self) -> LocalModel | None:
        try:
            return open_model(self._folder.start, as_draft=True)
        except LocalspecError:
            return None

    def _own_start(self) -> LocalModel:
        """The tokens that the head scores follow the replies, from round to round."""
        folder, features, target = self._folder, self._features, self._target
        if not self._stored_start():
            folder.journal.unlink(missing_ok=True)
            with replacing(folder.start, private=True) as scratch:
                wanted = target, self._design, self._spec.taps, features
                most = self._design.vocabulary
                write_initial_head(scratch, *wanted, with_norms=True, fewest_tokens=most)
        start, path = open_model(folder.start, as_draft=True), folder.path / "round.gguf"
        export_head(start, {}, path, tables=tables_for(features, start, target, _FEWEST_TOKENS))
        return open_model(path, as_draft=True)

    def _train(self, network: Network) -> None:
        old, new = old_and_new(self._features.samples, self._before)
        samples = old + new * max(1, round(len(old) / max(1, len(new))))
        rows = (_PASSES if old else _FIRST_PASSES) * sum(sample.scored for sample in new)
        steps = 1 + rows // network.design.batch_rows[0]
        journal, number = Journal(self._folder.journal, network.arrays()), self._number
        network.load_arrays(journal.arrays())
        trainer = Trainer(network, self._features, self._device, is_new=not self._published)
        latest, taken = place_in(self._folder.journal)
        for step in trainer.take_steps(samples, taken if latest == number else 0, steps):
            journal.write(network.arrays(), number, step)
            print(f"{step / steps:.0%}", flush=True)

    def _judged(self) -> LearningProgress:
        spec, before, number = self._spec, self._before, self._number
        judge = Judge(spec, self._features, self._target, self._device)
        acceptance, verdict = judge.verdict(number, before.verdicts.get(spec.rivals))
        if verdict.head != number:
            self._folder.head(number).unlink()
        others = {key: it for key, it in before.verdicts.items() if key != spec.rivals}
        has_stalled = spec.newest == before.newest and acceptance <= _RISE * before.acceptance
        return LearningProgress(
            rounds=number,
            newest=spec.newest,
            acceptance=acceptance,
            stalls=before.stalls + 1 if has_stalled else 0,
            verdicts=others | {spec.rivals: verdict},
        )

    def _make_room(self) -> None:
        samples, most = self._features.samples, _KEPT_SHARE * self._spec.most_rows
        if rows_used(samples) > (most + self._spec.most_rows) / 2:
            current = [it for it in samples if source_of(it.job) in self._spec.sources]
            self._features.keep_only(within(current, most), Reporter())


if __name__ == "__main__":
    try:
        TrainingRound(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=RoundSpec)).run()
    except Exception as error:
        sys.exit(" ".join(str(explained(error)).split()))
