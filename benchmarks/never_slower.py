"""Drafting against plain decoding, where it is likeliest to lose.

    python -m benchmarks.never_slower MODEL short --questions question.jsonl --sample 1
    python -m benchmarks.never_slower MODEL hard

`short` times the whole request, had the reply ended at each of its tokens. `hard` takes a useless
draft, one that costs too much, and a long prompt.
"""

import argparse
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from statistics import geometric_mean

import gguf
import numpy as np

from benchmarks.racing.race import Localspec, race
from benchmarks.support.loading import open_llm
from benchmarks.support.workloads import GREEDY, REPLY_TOKENS, eight_prompts, question, spec_bench
from localspec.models.resolve import obtain
from localspec.reporting import Reporter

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


def short_replies(options):
    model, speedups = options.model, {lengths: [] for lengths in LENGTHS}
    with open_llm(model, "none") as alone, open_llm(model) as drafting:
        lanes = plain, ours = Timeline(alone.pair), Timeline(drafting.pair)
        cases = spec_bench(alone, options.questions, options.sample) or eight_prompts(alone)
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


def write_useless_draft(model, path):
    """Copy the model with its embeddings shuffled, so that it speaks another language."""
    shutil.copy(obtain(model, Reporter()).shards[0], path)
    table = next(t for t in gguf.GGUFReader(path, "r+").tensors if t.name == "token_embd.weight")
    table.data[:] = np.random.default_rng(0).permutation(table.data)
    return str(path)


def bad_drafts(options):
    """A bad draft runs without lookup to make up for it. Nothing is learned beforehand."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        useless = write_useless_draft(options.useless, folder / "useless.gguf")
        drafts = ("none", useless, options.expensive, "auto")
        llms = [stack.enter_context(open_llm(options.model, draft)) for draft in drafts]
        lanes = [Localspec(llm.pair) for llm in llms]
        print("| Tokens/s (whole request) against plain | Useless | Expensive | No flags |")
        for case in eight_prompts(llms[0])[:: options.every]:
            limits = dict.fromkeys(lanes, REPLY_TOKENS)
            plain, *others = race(limits, case.prompt, GREEDY).values()
            cells = (
                f"{each.rate / plain.rate:.3f} ({each.speedup_over(plain):.3f}) |"
                for each in others
            )
            print(f"| {case.group} |", *cells, flush=True)


def long_prompt(model, tokens):
    """The target reads the prompt the same way in both lanes, so both are charged plain's time."""
    with open_llm(model, "none") as alone, open_llm(model) as drafting:
        vocabulary, lanes = alone.vocabulary, [Localspec(alone.pair), Localspec(drafting.pair)]
        manual = vocabulary.tokenize("\n".join(topics.values()), parse_control=False)
        text = "".join(map(vocabulary.spelling, manual[: tokens - 45]))
        prompt = question(alone, f"{text}\n\nExplain all of this to a beginner, at length.")
        prefill = race(dict.fromkeys(lanes, 1), prompt, GREEDY)[lanes[0]].seconds
        drafting.pair.rewind_drafts(0)
        plain, ours = race(dict.fromkeys(lanes, REPLY_TOKENS), prompt, GREEDY).values()
    print(
        f"{len(prompt):,} + {ours.tokens} tokens in {prefill:.0f} + {ours.seconds:.0f} s: "
        f"whole request {(prefill + plain.seconds_for(ours.tokens)) / (prefill + ours.seconds):.3f}"
        f", tokens/s {ours.rate / plain.rate:.3f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parts = parser.add_subparsers(dest="part", required=True)
    short = parts.add_parser("short")
    short.add_argument("--questions", type=Path, help="Spec-Bench's; else the eight prompts")
    short.add_argument("--sample", type=int, default=2, help="questions of each subtask")
    hard = parts.add_parser("hard")
    hard.add_argument("--useless", default="smollm2-135m:Q4_0", help="a model to shuffle")
    hard.add_argument("--expensive", default="smollm2-360m:F16")
    hard.add_argument("--every", type=int, default=2, help="take every nth of the eight prompts")
    hard.add_argument("--tokens", type=int, default=4000, help="of the long prompt")
    options = parser.parse_args()
    if options.part == "short":
        short_replies(options)
    else:
        bad_drafts(options)
        long_prompt(options.model, options.tokens)


if __name__ == "__main__":
    main()
