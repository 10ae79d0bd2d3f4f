"""The engine's own time for a step of four rows, with models that answer at once.

The vocabulary has 250,000 tokens and the history 32,000. The policy runs, with lookup and a
draft model, so a step samples up to seven rows of logits: three proposals, and four of the target.
As on a GPU, the draft gives shortlists, and a change of shape has a price. The work that is done
while the target computes is counted apart.

    python -m benchmarks.step_time
"""

import argparse
import time
from collections import defaultdict
from itertools import pairwise, product

import numpy as np

from benchmarks.support.traces import Recording
from localspec.drafters.kinds.lookup import LookupDrafter
from localspec.drafters.kinds.model import ModelDrafter
from localspec.engine.costs.cost_model import CostModel
from localspec.engine.events import Step
from localspec.engine.loop import Engine
from localspec.engine.request import Request
from localspec.engine.sampling.sampler import Sampler
from localspec.engine.spec_decode.adaptive import AdaptivePolicy
from localspec.engine.spec_decode.drafter_state import DrafterStats
from localspec.runtime.batches.prefill_time import PrefillTime
from localspec.runtime.batches.scores import Shortlist
from localspec.runtime.layout import MAX_BRANCHES, SHORTLIST
from localspec.sampling import Sampling

VOCABULARY, HISTORY, ROWS = 250_000, 32_000, 4
DISTINCT_ROWS = 64  # 64 MB, so that a row has left the cache when its turn comes again
RESHAPE = 0.3  # A change of shape costs this share of a step.
SAMPLINGS = {"Greedy": Sampling(temperature=0), "The defaults": Sampling(seed=1)}
OPEN = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}
ROW_SETTINGS = {
    "The defaults": {},
    "Top-p 0.95 alone": OPEN | {"top_p": 0.95},
    "Top-p 0.95 and min-p 0.05": OPEN | {"top_p": 0.95, "min_p": 0.05},
    "No truncation": OPEN,
    "Top-k 10,000 and top-p 0.95": OPEN | {"top_k": 10_000, "top_p": 0.95},
    "The defaults, with a penalty on all history": {"presence_penalty": 1, "repeat_last_n": 2**31},
    "The defaults, with DRY on all history": {"dry_multiplier": 0.8, "dry_penalty_last_n": -1},
    "The defaults, with XTC": {"xtc_probability": 0.5},
    "Top-n-sigma alone": OPEN | {"top_n_sigma": 1},
    "Typical-p alone": OPEN | {"typical_p": 0.9},
    "Mirostat 2": {"mirostat": 2},
}
RANDOM = np.random.default_rng(0)


def make_logits():
    """Zipf's law: from rows with one clear choice to rows with dozens."""
    ranks = np.log(np.arange(1, VOCABULARY + 1))
    rows = [RANDOM.permutation(-RANDOM.uniform(1.2, 4) * ranks) for _ in range(DISTINCT_ROWS)]
    return np.array(rows + rows[:ROWS], np.float32)


class Instant(Recording):
    """Hands out a view of logits by position. Time passes on a clock of its own."""

    vocabulary_size, max_outputs, max_branches = VOCABULARY, ROWS, MAX_BRANCHES
    now = 0.0

    def __init__(self, logits, seconds, shortlists=None):
        self.tokens, self._logits, self._seconds = [], logits, seconds
        self._shortlists, self.hidden, self.prefill_time = shortlists, [], PrefillTime()
        self.costs = CostModel.measured(dict.fromkeys((*range(1, ROWS + 1), 512), seconds))
        self.costs.reshape = (RESHAPE * seconds,)

    def decode(self, tokens, outputs, parents=(), meanwhile=None):
        self._rows = tokens[len(tokens) - len(parents) - 1 :]
        self.tokens += tokens[: len(tokens) - len(parents)]
        if meanwhile:
            started = time.perf_counter()
            meanwhile()
            self.hidden.append(time.perf_counter() - started)
        Instant.now += self._seconds
        first = (len(self.tokens) + len(parents) - outputs) % DISTINCT_ROWS
        return self._logits[first : first + outputs]

    def score(self, texts):
        row, at = self.decode(texts[self.index], 1)[0], (len(self.tokens) - 1) % DISTINCT_ROWS
        return [self._shortlists[at] if self._shortlists else row]


def shortlists_of(logits):
    highest = np.argpartition(logits, -SHORTLIST)[:, -SHORTLIST:].astype(np.int32)
    return [Shortlist(ids, row[ids], VOCABULARY) for ids, row in zip(highest, logits, strict=True)]


def time_steps(logits, sampling, shortlists, max_tokens):
    """Milliseconds of the steps that had four rows, those that sampled seven, and the hidden."""
    target, draft = Instant(logits, 0.01), Instant(logits, 0.001, shortlists)
    drafter = ModelDrafter("model", draft, draft.costs, clock=lambda: Instant.now)
    records = {"model": DrafterStats(), "lookup": DrafterStats()}
    policy = AdaptivePolicy(target.costs, LookupDrafter(), [drafter], records)
    engine = Engine(target, target, policy, lambda: Instant.now)
    prompt = (RANDOM.zipf(1.2, HISTORY) % VOCABULARY).tolist()
    events = engine.generate(prompt, Request(sampling=sampling, max_tokens=max_tokens))
    steps = [(time.perf_counter(), event) for event in events if isinstance(event, Step)]
    timed = [
        (1000 * (end - start - hidden), step)
        for ((start, _), (end, step)), hidden in zip(pairwise(steps), target.hidden, strict=True)
    ]
    return (
        [taken for taken, step in timed if len(step.drafted + step.branches) == ROWS - 1],
        [taken for taken, step in timed if step.accepted == ("model",) * (ROWS - 1)],
        [1000 * seconds for seconds in target.hidden],
    )


def time_rows(logits, rounds):
    """The last column is for random logits, which leave most tokens a real chance."""
    history = (RANDOM.zipf(1.2, HISTORY) % VOCABULARY).tolist()
    flat = RANDOM.normal(0, 2, (len(logits), VOCABULARY)).astype(np.float32)
    print("| Median and slowest tenth of a row | By Zipf's law | Normal, with a spread of 2 |")
    for name, settings in ROW_SETTINGS.items():
        sampler, cells = Sampler(Sampling(seed=1, **settings)), []
        for rows in (logits, flat):
            times = []
            for row in [*rows] * rounds:
                history.append(1)
                started = time.perf_counter()
                sampler.sample(row, history)
                times.append(1000 * (time.perf_counter() - started))
            cells.append("{:.2f} ms, {:.2f} ms |".format(*np.quantile(times, [0.5, 0.9])))
        print(f"| {name} |", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=4000)
    options = parser.parse_args()
    logits, timings = make_logits(), defaultdict(list)
    time_rows(logits, options.rounds)
    for _, (name, sampling) in product(range(options.rounds), SAMPLINGS.items()):
        timings[name].append(
            time_steps(logits, sampling, shortlists_of(logits), options.max_tokens)
        )
    print("| Median | All such steps | Three proposals, all accepted | Beside the GPU's work |")
    for name, rounds in timings.items():
        medians = (np.median(np.concatenate(each)) for each in zip(*rounds, strict=True))
        print(f"| {name} |", *(f"{median:.2f} ms |" for median in medians))


if __name__ == "__main__":
    main()
