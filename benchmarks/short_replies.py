"""The whole request against plain decoding, had the reply ended at each of its tokens."""

from statistics import geometric_mean

import numpy as np
from common import GREEDY, open_pair
from race import Localspec, race
from workloads import Workloads

LENGTHS = (range(1, 9), range(9, 33), range(33, 65))
_UNLIMITED = 1024
_REPEATS = 3  # The worst of single timings would mostly show the machine's noise.


class Timeline(Localspec):
    """It notes when each token comes. The engine is not told where the reply will be cut off."""

    def begin(self, prompt, sampling, max_tokens):
        super().begin(prompt, sampling, _UNLIMITED)
        self.times, self._wanted = [], max_tokens

    def reached(self, tokens):
        super().reached(tokens)
        self.times += [self.elapsed] * (tokens - len(self.times))

    def work(self):
        return super().work() and len(self.times) < self._wanted


def _ratios(plain, ours, prompt):
    longest = LENGTHS[-1][-1]
    race({plain: longest, ours: longest}, prompt, GREEDY)
    return np.divide(plain.times[:longest], ours.times[:longest])


def compare(model, options):
    speedups = {lengths: [] for lengths in LENGTHS}
    with open_pair(model, "none") as alone, open_pair(model) as drafting:
        lanes = plain, ours = Timeline(alone), Timeline(drafting)
        cases = Workloads(alone).chat(options.questions, options.sample)
        race(dict.fromkeys(lanes, 2), cases[0].prompt[:8], GREEDY)
        runs = [[_ratios(plain, ours, case.prompt) for case in cases] for _ in range(_REPEATS)]
    for repeats in zip(*runs, strict=True):
        ratios = np.median(repeats, axis=0).tolist()
        for lengths, found in speedups.items():
            found += ratios[lengths.start - 1 : lengths.stop - 1]
    print(f"\n| {model}, {len(cases)} prompts | Mean | Worst | Endings |")
    for lengths, found in speedups.items():
        cells = f"{geometric_mean(found):.3f}× | {min(found):.3f}× | {len(found)}"
        print(f"| {lengths[0]} to {lengths[-1]} tokens | {cells} |")
