"""Rollback and an MTP head on a generated hybrid, against llama-server.

    python -m benchmarks.hybrid FOLDER

The model has the layers of Qwen3.5 0.8B, and a vocabulary cut to make its output layer as small a
share as a 27B's. Its weights are random, and lean so little on the context that the head is often
right. So the costs are real, and the acceptance is made up.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from msgspec import structs

from benchmarks.racing.llama_server import Server
from benchmarks.racing.race import Localspec, race
from benchmarks.support.workloads import GREEDY, REPLY_TOKENS
from localspec.llm.pair import Pair
from localspec.models import generated
from localspec.models.catalog.entries import load_catalog
from localspec.plan.prepare import prepare
from localspec.reporting import Reporter
from localspec.runtime.library.quantize import quantize
from localspec.selftest.steering import text_of
from testkit.plans import parse_flags
from testkit.scripted import Outcome

VOCABULARY, CONTEXT_WEIGHT = 32_000, 0.03
PROMPTS = [text_of(64, seed) for seed in range(6)]
SERVER_LENGTHS = (1, 2, 3, 4, 7)


def make_model(folder):
    path, raw = folder / "hybrid-F16.gguf", folder / "raw.gguf"
    if not path.exists():
        shape = load_catalog().entry("qwen3.5-0.8b").shape
        shape = structs.replace(shape, vocabulary=VOCABULARY, tied=False)
        generated.target("qwen35", mtp_layers=1, context=CONTEXT_WEIGHT, shape=shape).write(raw)
        quantize(raw, path, "F16", lambda done: None)
        raw.unlink()
    return path


def open_pair(path, draft, snapshots=None):
    plan = prepare(str(path), *parse_flags(draft, ctx=2048), Reporter())
    if snapshots is not None:
        plan = plan.with_config(snapshots=snapshots)
    return Pair(plan, Reporter(), recalibrate=True)


def print_costs(pairs):
    """Medians of interleaved calls, each over the plain step of its own round."""
    ratios = defaultdict(list)
    for pair in pairs.values():
        pair.slots[0].rewind(0)
        pair.slots[0].decode(PROMPTS[0], 0)
    for _ in range(30):
        seconds = {}
        for name, pair in pairs.items():
            context = pair.slots[0]
            for action, call, arguments in (
                ("one row", context.decode, ([5], 1)),
                ("saving a checkpoint", context.checkpoint_step, ()),
                ("four rows", context.decode, ([5, 6, 7, 8], 4)),
                ("taking back two", context.rewind, (len(context.tokens) + 3,)),
            ):
                started = time.perf_counter()
                call(*arguments)
                seconds[name, action] = time.perf_counter() - started
        for key, each in seconds.items():
            ratios[key].append(each / seconds["plain", "one row"])
    for (name, action), each in ratios.items():
        print(f"{name}, {action}: {statistics.median(each):.3f} plain steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for a model of 1.2 GB")
    parser.add_argument("--peer", type=Path, help="llama-server's program; else it is built")
    parser.add_argument("--max-tokens", type=int, default=REPLY_TOKENS)
    options = parser.parse_args()
    path = make_model(options.folder)
    with ExitStack() as stack:
        pairs = {
            name: stack.enter_context(open_pair(path, *how))
            for name, how in (
                ("plain", ["none"]),
                ("auto", ["auto"]),
                ("no snapshots", ["auto", 0]),
            )
        }
        print_costs(pairs)
        lanes = {name: Localspec(pair) for name, pair in pairs.items()}
        threads = pairs["auto"].plan.machine.threads
        for length in (0, *SERVER_LENGTHS):
            flags = ["--spec-type", "draft-mtp", "--spec-draft-n-max", str(length)]
            server = Server(path, flags if length else [], threads, options.peer)
            lanes[f"server, {length} a step"] = stack.enter_context(server)
        limits = dict.fromkeys(lanes.values(), options.max_tokens)
        race(dict.fromkeys(limits, 4), text_of(8, 99), GREEDY)
        races = [race(limits, prompt, GREEDY) for prompt in PROMPTS]
        for name, lane in lanes.items():
            ratios = [each[lane].rate / each[lanes["plain"]].rate for each in races]
            mean = statistics.geometric_mean(ratios)
            print(f"| {name} | {mean:.2f} | {min(ratios):.2f} to {max(ratios):.2f} |")
        outcome = Outcome(pairs["auto"].engine, PROMPTS[0], max_tokens=options.max_tokens)
        print(f"(accepted, drafted) in one reply: {outcome.statistics.by_drafter}")


if __name__ == "__main__":
    main()
