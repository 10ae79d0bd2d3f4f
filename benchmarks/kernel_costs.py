"""What a step, a prefill and a load cost on localspec's kernels, against ggml's own.

Each kind of kernels has a process, and they take turns step by step. A ratio is the median over
the rounds, each of which compares with the stock kernels' one-row step of the same round.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import llama_cpp
from remote import Remote

from localspec.config import LoadConfig, Placement
from localspec.models.resolve import obtain
from localspec.plan.hardware.detect import detect
from localspec.runtime.context import Context
from localspec.runtime.layout import Layout
from localspec.runtime.model import Model
from localspec.ui.terminal.reporter import TerminalReporter

TEXT = Path(statistics.__file__).read_text(encoding="utf-8")
BATCH = 128
# A lane is (kernels, whether attention is flash, whether the file is mapped).
LANES = {
    "stock": ("stock", True, False),
    "stock, no flash attention": ("stock", False, False),
    "ours": ("auto", True, False),
    "ours, not packed": ("auto", True, True),
}


class Stepper:
    def __init__(self, shards, capacity, kv_type, flash, mapped):
        self._load = lambda: Model(shards, Placement(0), name="the model", mapped=mapped)
        self._model = self._load()
        params = llama_cpp.llama_context_default_params()
        if not flash:
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        layout = Layout.choose(
            LoadConfig(ctx=capacity, kv_type=kv_type), 32, on_gpu=False, branching=True
        )
        with patch.object(llama_cpp, "llama_context_default_params", lambda: params):
            (self._slot,) = Context(self._model, layout, detect().threads).slots
        self._tokens = self._model.vocabulary.tokenize(TEXT, parse_control=False)

    def load(self):
        started = time.perf_counter()
        model = self._load()
        seconds = time.perf_counter() - started
        model.close()
        return seconds

    def decode(self, depth, rows, outputs):
        self._slot.rewind(depth)
        started = time.perf_counter()
        self._slot.decode(self._tokens[depth : depth + rows], outputs)
        return time.perf_counter() - started


def median_ratio(above, below):
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def measure(lanes, arguments):
    """Return the seconds of each (lane, what), where `what` is "load", "prefill" or some rows."""
    seconds, depth = defaultdict(list), arguments.depth
    jobs = [("load", "load", ())] * arguments.loads
    jobs += [("prefill", "decode", (start, BATCH, 0)) for start in range(0, depth, BATCH)]
    jobs += [("prefill", "decode", (depth, BATCH, 0))] * 3
    jobs += [(rows, "decode", (depth, rows, rows)) for rows in arguments.rows] * arguments.rounds
    for what, method, values in jobs:
        for name, lane in lanes.items():
            seconds[name, what].append(getattr(lane, method)(*values))
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, default=BATCH, help=f"a multiple of {BATCH}")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--loads", type=int, default=5)
    parser.add_argument("--kv-type", default="f16")
    parser.add_argument("--lanes", nargs="+", choices=LANES, default=list(LANES))
    parser.add_argument("--rival", help="a script that plugs in other kernels")
    arguments = parser.parse_args()
    shards = obtain(arguments.model, TerminalReporter()).shards
    wanted = {name: LANES[name] for name in arguments.lanes}
    if arguments.rival:
        wanted["rival"] = (arguments.rival, True, False)
    with ExitStack() as stack:
        common = shards, arguments.depth + 2 * BATCH, arguments.kv_type
        lanes = {
            name: stack.enter_context(Remote(kernels, Stepper, *common, flash, mapped))
            for name, (kernels, flash, mapped) in wanted.items()
        }
        seconds = measure(lanes, arguments)

    first = next(iter(lanes))
    print("| |", *(f"{rows} rows |" for rows in arguments.rows), "Prefill | Load |")
    for name in lanes:
        cells = [
            f"{median_ratio(seconds[name, rows], seconds[first, arguments.rows[0]]):.2f} "
            f"({1000 * statistics.median(seconds[name, rows]):.1f} ms)"
            for rows in arguments.rows
        ]
        prefill, theirs = (statistics.mean(seconds[each, "prefill"]) for each in (name, first))
        cells.append(f"{theirs / prefill:.2f} ({BATCH / prefill:.0f} tokens/s)")
        if loads := seconds[name, "load"]:
            ratio = median_ratio(loads, seconds[first, "load"])
            cells.append(f"{ratio:.2f} ({statistics.median(loads):.2f} s)")
        print(f"| {name} |", *(f"{cell} |" for cell in cells))


if __name__ == "__main__":
    main()
