"""localspec with no flags against llama-server: plain, with its default draft, and tuned."""

import argparse
import json
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from common import (
    GREEDY,
    PROMPTS,
    REPLY_TOKENS,
    WARM,
    encode,
    open_pair,
    server_flags,
    spec_bench_sample,
)
from llama_server import Server
from race import Elsewhere, Localspec, race
from remote import Remote

DEFAULT_DRAFT = {"spec-type": "draft-simple", "model-draft": "smollm2-135m:Q4_0"}
# A plain token costs the same whatever the text, so plain lanes write only a part of the reply.
PLAIN_LANES, PLAIN_SHARE = ("plain", "server plain"), 1 / 3
COMPARISONS = (
    ("auto", "server best"),
    ("auto", "server default"),
    ("auto", "rival"),
    ("auto", "plain"),
    ("plain", "server plain"),
    ("server best", "server plain"),
    ("warm auto", "warm server best"),
)


class NoFlags(Localspec):
    """It drafts as for a request without a seed, whatever its kernels are."""

    def __init__(self, model):
        super().__init__(open_pair(model))
        self.pair.engine.reproducible = None

    def begin(self, prompt, sampling, max_tokens):
        self.pair.rewind_drafts(0)  # It must decide again whether the prompt is worth a prefill.
        super().begin(prompt, sampling, max_tokens)


def open_lanes(stack, model, tuned, rival):
    """Return the lanes of the greedy races, and those of the races at temperature 0.8."""
    auto, plain = NoFlags(model), Localspec(stack.enter_context(open_pair(model, "none")))
    pair = stack.enter_context(auto.pair)

    def server(setting):
        flags = server_flags(setting)
        return stack.enter_context(Server(pair.target.shards[0], flags, pair.plan.machine.threads))

    greedy = {"auto": auto, "plain": plain, "server plain": server({})}
    greedy["server best"] = server(tuned["greedy"])
    if any(not spec.is_foreign for spec in pair.drafters.specs):
        greedy["server default"] = server(DEFAULT_DRAFT)
    if rival:
        greedy["rival"] = Elsewhere(stack.enter_context(Remote(rival, NoFlags, model)))
    if "warm" not in tuned:
        return greedy, {}
    warm = greedy["server best"] if tuned["warm"] == tuned["greedy"] else server(tuned["warm"])
    return greedy, {"warm auto": auto, "warm server best": warm}


def run(lanes, prompt, sampling, max_tokens):
    limits = {
        lane: round(max_tokens * (PLAIN_SHARE if name in PLAIN_LANES else 1))
        for name, lane in lanes.items()
    }
    results = race(limits, prompt, sampling)
    return {name: results[lane] for name, lane in lanes.items()}


def print_row(label, races):
    def cell(ours, theirs):
        if theirs not in races[0]:
            return "|"
        return f"{geometric_mean(each[ours].rate / each[theirs].rate for each in races):.3f} |"

    plain = geometric_mean(each["plain"].rate for each in races)
    print(f"| {label} | {plain:.1f} |", *(cell(*names) for names in COMPARISONS), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tuned", type=Path, required=True, help="from tune_server.py")
    parser.add_argument("--spec-bench", type=Path, help="Spec-Bench's questions, as JSON Lines")
    parser.add_argument("--sample", type=int, default=1, help="questions of each subtask")
    parser.add_argument("--repeat", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=REPLY_TOKENS)
    parser.add_argument("--reasoning", choices=["on", "off"], help="as for chat")
    parser.add_argument("--rival", help="a script that plugs other kernels into localspec")
    arguments = parser.parse_args()
    cases = PROMPTS + spec_bench_sample(arguments.spec_bench, arguments.sample)

    print("| | Plain tok/s |", *(f"{ours} / {theirs} |" for ours, theirs in COMPARISONS))
    groups = defaultdict(list)
    with ExitStack() as stack:
        tuned = json.loads(arguments.tuned.read_text())
        greedy, warm = open_lanes(stack, arguments.model, tuned, arguments.rival)
        pair = greedy["auto"].pair
        race(
            dict.fromkeys([*greedy.values(), *warm.values()], 4), encode(pair, cases[0])[:8], GREEDY
        )
        for case in cases:
            prompt, limit = encode(pair, case, arguments.reasoning), arguments.max_tokens
            for number in range(1, arguments.repeat + 1):
                results = run(greedy, prompt, GREEDY, limit)
                results |= run(warm, prompt, replace(WARM, seed=number), limit)
                print_row(f"{case['category']}, round {number}", [results])
                source = "baseline" if case in PROMPTS else "Spec-Bench"
                for group in (f"{source} {case['category']}", source, f"round {number}", "all"):
                    groups[group].append(results)
    print()
    for label in sorted(groups):
        print_row(label, groups[label])
    # Later rounds find the prompt in the cache. A reply's length is taken out of the comparison.
    seconds = {
        name: geometric_mean(
            each[name].seconds_for(each["auto"].tokens) for each in groups["round 1"]
        )
        for name in greedy
    }
    for name, theirs in seconds.items():
        print(f"Whole request, {name} over auto: {theirs / seconds['auto']:.3f}")


if __name__ == "__main__":
    main()
