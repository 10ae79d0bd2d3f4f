"""The whole request against plain decoding, had the reply ended at each of its tokens."""

from statistics import geometric_mean

from common import GREEDY, open_pair
from race import Localspec, race
from workloads import Workloads

LENGTHS = (range(1, 9), range(9, 33), range(33, 65))
_UNLIMITED = 1024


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


def compare(model, options):
    speedups = {lengths: [] for lengths in LENGTHS}
    with open_pair(model, "none") as alone, open_pair(model) as drafting:
        lanes = plain, ours = Timeline(alone), Timeline(drafting)
        cases = Workloads(alone).chat(options.questions, options.sample)
        race(dict.fromkeys(lanes, 2), cases[0].prompt[:8], GREEDY)
        for case in cases:
            race(dict.fromkeys(lanes, LENGTHS[-1][-1]), case.prompt, GREEDY)
            ratios = [theirs / own for theirs, own in zip(plain.times, ours.times, strict=False)]
            for lengths, found in speedups.items():
                found += ratios[lengths.start - 1 : lengths.stop - 1]
    print(f"\n| {model}, {len(cases)} prompts | Mean | Worst | Endings |")
    for lengths, found in speedups.items():
        cells = f"{geometric_mean(found):.3f}× | {min(found):.3f}× | {len(found)}"
        print(f"| {lengths[0]} to {lengths[-1]} tokens | {cells} |")
