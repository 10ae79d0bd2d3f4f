"""The second part of a run: teaching the head, and keeping the best that it has been."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from operator import mul
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from localspec.reporting import Reporter
from localspec.runtime.interrupts import deferred_interrupt
from localspec.store.files import replacing
from localspec.train.config import MOST_EPOCHS
from localspec.train.data.batches import TrainingBatch, grouped, make_batch
from localspec.train.data.features import Features, Sample
from localspec.train.head.network import Network
from localspec.train.optim.device import TorchDevice
from localspec.train.optim.loss import acceptance_by_depth, draft_loss, guesses_by_depth
from localspec.train.optim.muon import Muon
from localspec.train.workspace import Workspace

_VERSION = 1  # of a checkpoint
_RATE, _RATE_WIDTH, _FINE_TUNING_SHARE = 8e-3, 384, 0.2
_DECAY, _WARM_UP_STEPS, _COOLING_SHARE = 0.1, 10, 0.7
_NOISE = 0.7  # on each tapped value, so that a few replies are not learned by heart
_VALIDATION_SHARE, _MAX_VALIDATIONS = 0.05, 40  # of the time, and in a run


@dataclass
class TrainingProgress:
    seconds: float = 0.0
    steps: int = 0
    tokens: int = 0
    loss: float = math.nan
    """This is the loss of a draft's first token, over the latest steps."""
    acceptance: tuple[float, ...] = ()
    """This belongs to the best weights so far."""


class Trainer:
    def __init__(
        self, network: Network, features: Features, device: TorchDevice, *, is_new: bool
    ) -> None:
        self._network, self._features, self._device = network.to(device.place), features, device
        self._samples = features.part(held_out=False)
        self._tokens = sum(sample.scored for sample in self._samples)
        weights = list(network.parameters())
        self._optimizers = [
            Muon([each for each in weights if each.ndim == 2], _DECAY, device.precision),
            torch.optim.Adam([each for each in weights if each.ndim == 1], betas=(0.9, 0.95)),
        ]
        rate = _RATE * min(1, _RATE_WIDTH / network.design.width) ** 0.75
        self._rate = rate if is_new else rate * _FINE_TUNING_SHARE
        self.progress, self.best = TrainingProgress(), dict[str, NDArray[np.float32]]()

    def run(self, seconds: float, workspace: Workspace, reporter: Reporter) -> bool:
        """Return False if Ctrl-C ended it. Either way `best` and the checkpoint are current."""
        progress, is_resumed = self.progress, bool(self.best)
        end, origin = progress.seconds + seconds, time.monotonic() - progress.seconds

        def clock() -> float:
            progress.seconds = time.monotonic() - origin
            return progress.seconds

        with reporter.task("Training") as advance, deferred_interrupt() as interrupted:
            if is_resumed:  # The held-out replies may have grown since it was judged.
                progress.acceptance = self._acceptance_of_best()
            before, latest, validated = clock(), self._validate(workspace), clock()
            end = max(end - 2 * (validated - before), 1e-9)  # for the last review, and the export
            interval = max((validated - before) / _VALIDATION_SHARE, end / _MAX_VALIDATIONS)
            for batch in self._batches(self._samples, progress.steps):
                done = max(clock() / end, progress.tokens / (MOST_EPOCHS * self._tokens))
                if interrupted.is_set() or (done >= 1 and progress.steps):
                    break
                self._step(batch, done if progress.steps else 0)
                if clock() - validated > interval and end - clock() > interval / 4:
                    latest, validated = self._validate(workspace), clock()
                rates = ", ".join(f"{rate:.0%}" for rate in latest)
                reporter.detail(f"loss {progress.loss:.2f}, held-out acceptance by depth {rates}")
                advance(done)
            self._validate(workspace)
        return not interrupted.is_set()

    def take_steps(self, samples: Sequence[Sample], taken: int, steps: int) -> Iterator[int]:
        """Go on to so many steps in all, and yield each one's number. The caller keeps the work."""
        batches = self._batches(samples, len(samples) + taken)
        for step, batch in zip(range(taken, steps), batches, strict=False):
            self._step(batch, step / steps)
            yield step + 1

    def guesses(self, samples: Sequence[Sample]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        with self._device.autocast():
            parts = [guesses_by_depth(self._network, batch) for batch in self._batches_of(samples)]
        tokens, confidences = (torch.cat(it, 1).cpu().numpy() for it in zip(*parts, strict=True))
        return tokens, confidences

    def resume(self, checkpoint: Path) -> bool:
        """Return False if the checkpoint is damaged, or another version's."""
        try:
            saved = torch.load(checkpoint, "cpu", weights_only=True)
            if saved["version"] != _VERSION:
                return False
            progress = TrainingProgress(**saved["progress"])
            self._network.load_state_dict(saved["network"])
        except Exception:  # PyTorch has no one type for that.
            return False
        for optimizer, state in zip(self._optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.progress = progress
        self.best = {name: tensor.numpy() for name, tensor in saved["best"].items()}
        return True

    def _batches(self, samples: Sequence[Sample], seed: int) -> Iterator[TrainingBatch]:
        random = np.random.default_rng(seed)
        while True:
            shuffled = [samples[at] for at in random.permutation(len(samples))]
            yield from self._batches_of(shuffled, random)

    def _batches_of(
        self, samples: Sequence[Sample], random: np.random.Generator | None = None
    ) -> Iterator[TrainingBatch]:
        for group in grouped(samples, *self._network.design.batch_rows):
            texts = [(self._features.read(sample), sample.first) for sample in group]
            yield make_batch(texts, self._device.place, random)

    def _step(self, batch: TrainingBatch, done: float) -> None:
        progress = self.progress
        batch.states.mul_(torch.empty_like(batch.states).uniform_(1 - _NOISE, 1 + _NOISE))
        with self._device.autocast():
            loss, first = draft_loss(self._network, batch)
        torch.autograd.backward(loss)
        progress.steps, progress.tokens = progress.steps + 1, progress.tokens + len(batch.scored)
        rate = self._rate * min(1, progress.steps / _WARM_UP_STEPS, (1 - done) / _COOLING_SHARE)
        if torch.nn.utils.clip_grad_norm_(self._network.parameters(), 1.0).isfinite():
            progress.loss = (
                first if math.isnan(progress.loss) else 0.9 * progress.loss + 0.1 * first
            )
            for optimizer in self._optimizers:
                optimizer.param_groups[0]["lr"] = rate
                optimizer.step()
        self._network.zero_grad()

    def _validate(self, workspace: Workspace) -> tuple[float, ...]:
        acceptance = self._acceptance()
        if not self.best or _accepted(acceptance) >= _accepted(self.progress.acceptance):
            self.best, self.progress.acceptance = self._network.arrays(), acceptance
        saved = {
            "version": _VERSION,
            "progress": asdict(self.progress),
            "network": self._network.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
            "best": {name: torch.from_numpy(array) for name, array in self.best.items()},
        }
        with replacing(workspace.checkpoint, private=True) as scratch, scratch.open("wb") as file:
            try:
                torch.save(saved, file)
            except RuntimeError as error:  # which hides a full disk
                raise (error.__context__ or error) from None
        workspace.note_trained(self.progress.seconds)
        return acceptance

    def _acceptance(self) -> tuple[float, ...]:
        with self._device.autocast():
            batches = self._batches_of(self._features.part(held_out=True))
            return acceptance_by_depth(self._network, batches)

    def _acceptance_of_best(self) -> tuple[float, ...]:
        present = self._network.arrays()
        self._network.load_arrays(self.best)
        acceptance = self._acceptance()
        self._network.load_arrays(present)
        return acceptance


def _accepted(acceptance: Sequence[float]) -> float:
    return float(sum(accumulate(acceptance, mul)))
