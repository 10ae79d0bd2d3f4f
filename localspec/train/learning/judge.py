"""Whether a new head beats what drafts now, on replies that none of them has trained on."""

from pathlib import Path

import numpy as np

from localspec.drafters.history import ReplyHistory
from localspec.drafters.kinds.eagle import EagleSpec
from localspec.models.gguf.local import LocalModel, open_model
from localspec.models.info import ModelInfo
from localspec.store.learned import HeadFolder, HeadVerdict
from localspec.train.data.features import Features, Sample
from localspec.train.data.split import source_of
from localspec.train.head.network import Network
from localspec.train.learning.dataset import FEWEST_HELD_OUT, JUDGED_REPLIES
from localspec.train.learning.replay import Guesses, replayed_speedup
from localspec.train.learning.round_spec import RoundSpec
from localspec.train.optim.device import TorchDevice
from localspec.train.optim.trainer import Trainer
from localspec.train.stages.optimize import lookup_guesses

_CLEAR_GAIN = 1.005
# The engine reaches less than a replay, and more so with a head. On SmolLM2 360M, a head's replay
# was so much too fast beside lookup's replay, and beside the clock.
_OVER_LOOKUP, _OVER_THE_CLOCK = 1.05, 1.1


class Judge:
    def __init__(
        self, spec: RoundSpec, features: Features, target: LocalModel, device: TorchDevice
    ) -> None:
        self._spec, self._features, self._target, self._device = spec, features, target, device
        self._samples = samples = features.part(held_out=True)[-JUDGED_REPLIES:]
        timed = [it for it in samples if source_of(it.job) in (spec.speedups or ())]
        self._is_timed = not spec.head and len(timed) >= FEWEST_HELD_OUT
        if self._is_timed:
            self._samples = timed
        texts = (features.read(it)[it.first :] for it in self._samples)
        pairs = [np.stack([rows["token"], rows["ids"][:, 0]]) for rows in texts]
        tokens, self._likeliest = np.hstack(pairs)
        self._written = np.roll(tokens, -1)  # A reply's last token has no row.
        ends = np.cumsum([it.scored for it in self._samples]) - 1
        self._written[ends] = self._likeliest[ends]
        self._lookup = self._lookup_guesses()

    def verdict(self, number: int, before: HeadVerdict | None) -> tuple[float, HeadVerdict]:
        """Judge that round's head. Also return how often the first token of its draft is right."""
        spec, folder = self._spec, HeadFolder(Path(self._spec.folder))
        acceptance, new = self._replay(folder.head(number))
        in_use = self._replay(folder.head(spec.head))[1] if spec.head else 0
        usual = _OVER_LOOKUP * replayed_speedup(spec.step_costs, self._lookup)
        if spec.speedups is None and spec.start and spec.drafts_with_start:
            _, usual = self._replay(Path(spec.start))
        elif spec.speedups is not None:
            if not (in_use or self._is_timed):
                return acceptance, HeadVerdict()
            # Lookup is one of the rivals, and has gone on learning since they were timed.
            usual = max(usual, self._timed_speedup(in_use, before))
        if new > _CLEAR_GAIN * max(in_use, usual):
            return acceptance, HeadVerdict(number, new / usual)
        return acceptance, HeadVerdict(spec.head, in_use / usual) if in_use else HeadVerdict()

    def _timed_speedup(self, in_use: float, before: HeadVerdict | None) -> float:
        """Return the speed of rivals that cannot be replayed, on the scale of a head's replay."""
        if in_use:  # They have drafted nothing since a head beat them.
            return in_use / ((before and before.gain) or 1)
        speedups = self._spec.speedups or {}
        steps = sum(it.scored / speedups[source_of(it.job)] for it in self._samples)
        return _OVER_THE_CLOCK * len(self._written) / steps

    def _replay(self, path: Path) -> tuple[float, float]:
        """A head shares the sampler's noise, so it is held to the target's likeliest token."""
        file, target = open_model(path, as_draft=True), ModelInfo.read(self._target)
        network = Network.reading(self._features, file, self._target)
        trainer = Trainer(network, self._features, self._device, is_new=False)
        tokens, confidences = trainer.guesses(self._samples)
        head = Guesses(tokens, confidences, tokens == self._likeliest)
        cost = EagleSpec.read(file, target).cost(target, lambda _: 1.0).each_token
        speedup = replayed_speedup(self._spec.step_costs, self._lookup, head, cost)
        return float(head.are_right[0].mean()), speedup

    def _lookup_guesses(self) -> Guesses:
        """Beside a rival's timing, lookup knows only what was stored before each timed reply."""
        samples, history, guesses = self._features.samples, ReplyHistory(), []
        if not self._is_timed:
            history.replace_with(self._entry(it) for it in samples if not it.held_out)
        for sample in samples[: samples.index(self._samples[-1]) + 1]:
            if sample in self._samples:
                guesses += [it for it, _ in lookup_guesses(self._features, [sample], history)]
            elif self._is_timed and not sample.held_out:
                history.add(*self._entry(sample))
        tokens, confidences = np.full(len(guesses), -1), np.zeros(len(guesses), np.float32)
        for place, guess in enumerate(guesses):
            if guess and self._spec.has_lookup:
                tokens[place], confidences[place] = guess.token, guess.confidence
        return Guesses(tokens, confidences, tokens == self._written)

    def _entry(self, sample: Sample) -> tuple[list[int], list[int], str]:
        tokens = self._features.read(sample)["token"].tolist()
        return tokens[: sample.first], tokens[sample.first :], ""
