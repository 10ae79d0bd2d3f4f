"""What a step and a prefill cost on localspec's kernels, against ggml's own.

Each kind of kernels has a process, and they take turns step by step. A ratio is the median over
the rounds, each of which compares with the stock kernels' one-row step of the same round.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from unittest.mock import patch

import llama_cpp
from msgspec import structs

from benchmarks.support.remote import Remote
from localspec.config import LoadConfig, Placement
from localspec.models.catalog.entries import load_catalog
from localspec.models.resolve import obtain
from localspec.plan.hardware.detect import detect
from localspec.runtime.context import Context
from localspec.runtime.layout import Layout
from localspec.runtime.model import Model
from localspec.ui.terminal.reporter import TerminalReporter
from testkit.models.skeleton import architecture_of, write_skeleton
from testkit.models.weight_types import WEIGHT_TYPES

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
        self._model = Model(shards, Placement(0), name="the model", mapped=mapped)
        params = llama_cpp.llama_context_default_params()
        if not flash:
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        config = LoadConfig(ctx=capacity, kv_type=kv_type)
        layout = Layout.choose(config, 32, on_gpu=False, branching=not self._model.has_state)
        with patch.object(llama_cpp, "llama_context_default_params", lambda: params):
            (self._slot,) = Context(self._model, layout, detect().threads).slots
        self._tokens = self._model.vocabulary.tokenize(TEXT, parse_control=False)

    def decode(self, depth, rows, outputs):
        """A recurrent state cannot be cut, so it goes back to a checkpoint."""
        self._slot.rewind(depth)
        self._slot.checkpoint_step()
        started = time.perf_counter()
        self._slot.decode(self._tokens[depth : depth + rows], outputs)
        return time.perf_counter() - started


def median_ratio(above, below):
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def write_model(folder, weight_type):
    """This has six layers of SmolLM2 1.7B's size, whose matrices are all of one type."""
    shape, layers = load_catalog().entry("smollm2-1.7b").shape, 6
    caches = (structs.replace(shape.caches[0], layers=layers),)
    shape = structs.replace(shape, layers=layers, vocabulary=8192, caches=caches)
    return write_skeleton(folder / f"{weight_type}.gguf", "llama", shape, weight_type=weight_type)


def add_arguments(parser):
    add = parser.add_argument
    add("models", nargs="*", help="a model, a weight type, or CATALOG-NAME@TYPE")
    add("--every-type", action="store_true", help="a generated model for each weight type")
    add("--depth", nargs="+", type=int, default=[BATCH], help=f"multiples of {BATCH}")
    add("--rows", nargs="+", type=int, default=[1, 2, 4, 8, 16])
    add("--rounds", type=int, default=9)
    add("--lanes", nargs="+", choices=LANES, default=["stock", "ours"])


def compare(options):
    models = [*options.models, *WEIGHT_TYPES] if options.every_type else options.models
    print("| In stock's one-row steps |", *(f"{rows} rows |" for rows in options.rows), "Prefill |")
    for model, depth, kv_type in product(models, options.depth, options.kv_type):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            common = _shards(model, Path(folder)), depth + 2 * BATCH, kv_type
            lanes = {
                name: stack.enter_context(Remote(kernels, Stepper, *common, flash, mapped))
                for name, (kernels, flash, mapped) in LANES.items()
                if name in options.lanes
            }
            _print_rows(
                f"{model}, depth {depth}, {kv_type}", _measure(lanes, depth, options), options.rows
            )


def _shards(model, folder):
    name, _, weight_type = model.rpartition("@")
    if weight_type not in WEIGHT_TYPES:
        return obtain(model, TerminalReporter()).shards
    if not name:
        return [write_model(folder, weight_type)]
    entry, path = load_catalog().entry(name), folder / "generated.gguf"
    return [write_skeleton(path, architecture_of(entry), entry.shape, weight_type=weight_type)]


def _measure(lanes, depth, options):
    """Return each lane's seconds, for "prefill" and for each number of rows."""
    seconds = {name: defaultdict(list) for name in lanes}
    jobs = [("prefill", (start, BATCH, 0)) for start in range(0, depth, BATCH)]
    jobs += [("prefill", (depth, BATCH, 0))] * 2
    jobs += [(rows, (depth, rows, rows)) for rows in options.rows] * options.rounds
    for what, values in jobs:
        for name, lane in lanes.items():
            seconds[name][what].append(lane.decode(*values))
    return seconds


def _print_rows(label, seconds, sizes):
    first = next(iter(seconds.values()))
    for name, own in seconds.items():
        cells = []
        for rows in sizes:
            steps, ms = (
                median_ratio(own[rows], first[sizes[0]]),
                1000 * statistics.median(own[rows]),
            )
            cells.append(f"{steps:.2f} ({ms:.1f} ms)")
        rate = BATCH / statistics.mean(own["prefill"])
        cells.append(f"{median_ratio(first['prefill'], own['prefill']):.2f}× ({rate:.0f} tokens/s)")
        print(f"| {label}, {name} |", *(f"{cell} |" for cell in cells), flush=True)
