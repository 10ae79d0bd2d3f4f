"""`localspec batch` with its own number of slots, against the same with --parallel 1.

    python -m benchmarks.batch MODEL question.jsonl

Both answer the first turns of evenly spaced prompts, greedily, side by side in slices as
racing/race.py describes. Each is loaded once beforehand, so that no first timing is counted.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.racing.race import SLICE_SECONDS, Lane, race
from localspec.batch.run import open_batch
from localspec.config import LoadConfig
from localspec.llm.options import ModelOptions
from localspec.ui.terminal.reporter import TerminalReporter
from testkit.prompt_files import read_cases


class Batch(Lane):
    def __init__(self, opened, resources):
        super().__init__()
        started = time.perf_counter()
        self.run = resources.enter_context(opened)
        self.loading = time.perf_counter() - started

    def begin(self, *_):
        self._steps = self.run.steps()

    def work(self):
        deadline = self.elapsed + SLICE_SECONDS
        for _ in self._steps:
            self.reached(self.run.tokens)
            if self.elapsed >= deadline:
                return True
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="any file that `batch` reads")
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--longest", type=int, help="leave out prompts of more characters")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--slots", type=int, nargs="*", default=[], help="race these too")
    options = parser.parse_args()

    cases = [replace(case, turns=case.turns[:1]) for case in read_cases(options.prompts)]
    cases = [it for it in cases if not options.longest or len(it.turns[0]) <= options.longest]
    cases = [cases[at * len(cases) // options.count] for at in range(options.count)]
    settings = {"temperature": 0, "max_tokens": options.max_tokens}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as resources:

        def opened(slots):
            chosen = ModelOptions(config=LoadConfig().with_flags(parallel=slots), settings=settings)
            out = Path(folder, f"{slots}.jsonl")
            return open_batch(options.model, chosen, cases, None, out, TerminalReporter())

        lanes = []
        for slots in (1, None, *options.slots):
            with opened(slots):
                pass
            lanes.append(Batch(opened(slots), resources))
        race(dict.fromkeys(lanes, options.max_tokens), None, None)
    print_table(lanes)


def print_table(lanes):
    one, rows = lanes[0], lanes[0].run.answers.rows
    read = sum(row["prompt_tokens"] for row in rows.values())
    print(f"{len(rows)} prompts of {read:,} tokens, and replies of {one.run.tokens:,}")
    print("| Slots | Loading, s | Answering, s | Speed-up | With loading | Same rows |")
    for lane in lanes:
        seconds, own = lane.result.seconds, lane.run.answers.rows
        whole = (one.loading + one.result.seconds) / (lane.loading + seconds)
        same = sum(own[key]["text"] == row["text"] for key, row in rows.items())
        print(
            f"| {lane.run.llm.load.slots} | {lane.loading:.2f} | {seconds:.2f} "
            f"| {one.result.seconds / seconds:.2f}× | {whole:.2f}× | {same} |"
        )


if __name__ == "__main__":
    main()
