"""Whole requests over HTTP: `localspec serve` with no flags, against each peer's best setting."""

from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import product
from statistics import geometric_mean

from common import GREEDY, open_pair
from http_lanes import Ours
from race import race
from tuning import Peer
from workloads import Workloads

from localspec.sampling import Sampling
from testkit.plans import parse_flags

_PLAIN = "plain decoding"
_PLAIN_TOKENS = 24  # A plain token costs the same whatever the text.


def compare(model, options):
    with open_pair(model) as pair:
        path, threads = pair.target.shards[0], pair.plan.machine.threads
        has_draft = any(not spec.is_foreign for spec in pair.drafters.specs)
        workloads = Workloads(pair)
        cases = {
            "chat": workloads.chat(options.questions, options.sample),
            "deep": workloads.deep(),
            "agents": workloads.agents(),
        }
        tuning = {name: workloads.for_tuning(name) for name in cases}
    peers = [Peer(program, path, threads, options.tuned) for program in options.peer]
    for name, kv_type, temperature in product(
        options.workload, options.kv_type, options.temperature
    ):
        sampling = replace(Sampling(seed=1), temperature=temperature)
        settings = [
            peer.best_runtime(tuning[name], GREEDY)
            if name == "deep"
            else peer.best(name, tuning[name], sampling, has_draft)
            for peer in peers
        ]
        print(f"\n{model}, {name}, {kv_type} cache, temperature {temperature}")
        with ExitStack() as stack:

            def ours(draft, kv_type=kv_type):
                return stack.enter_context(
                    closing(Ours(model, parse_flags(draft, kv_type=kv_type)))
                )

            # At depth, every program decodes plainly.
            lanes = {"localspec": ours("none" if name == "deep" else "auto")}
            if options.plain and name != "deep":
                lanes[_PLAIN] = ours("none")
            longest = max(len(case.prompt) + case.max_tokens for case in cases[name])
            sizes = {"ctx-size": longest + 256, "cache-type-k": kv_type, "cache-type-v": kv_type}
            for peer, setting in zip(peers, settings, strict=True):
                print(f"{peer.dialect.name}: {setting}")
                if kv_type != "f16":
                    setting = setting | {"flash-attn": "on"}
                lanes[peer.dialect.name] = stack.enter_context(peer.open(setting | sizes))
            race_cases(lanes, cases[name], sampling, remembers=name == "agents")


def race_cases(lanes, cases, sampling, *, remembers):
    race(dict.fromkeys(lanes.values(), 4), cases[0].prompt[:8], sampling)
    for lane in lanes.values():
        lane.remembers = remembers
    print(
        "| Whole request (prefill, decoding) | Our prefill, decoding |",
        *(f"Over {name} |" for name in [*lanes][1:]),
    )
    groups = defaultdict(list)
    for group, prompt, most in cases:
        limits = {lane: _PLAIN_TOKENS if name == _PLAIN else most for name, lane in lanes.items()}
        results = list(race(limits, prompt, sampling).values())
        if min(result.tokens for result in results) < 2:
            print(f"A reply in {group} had no second token, and is left out.")
            continue
        for each in (group, "all"):
            groups[each].append((len(prompt), results))
    for group in sorted(groups, key=lambda group: group == "all"):
        _print_row(group, groups[group])


def _print_row(label, races):
    """Programs write replies of different lengths, so the longer is scaled down."""
    prefill = geometric_mean(length / ours.first_token for length, (ours, *_) in races)
    decoding = geometric_mean(ours.rate for _, (ours, *_) in races)
    cells = [f"{label} ({len(races)})", f"{prefill:.0f}, {decoding:.1f} tokens/s"]
    for index in range(1, len(races[0][1])):
        pairs = [(results[0], results[index]) for _, results in races]
        whole = geometric_mean(ours.speedup_over(theirs) for ours, theirs in pairs)
        first = geometric_mean(theirs.first_token / ours.first_token for ours, theirs in pairs)
        later = geometric_mean(ours.rate / theirs.rate for ours, theirs in pairs)
        cells.append(f"{whole:.2f}× ({first:.2f}, {later:.2f})")
    print("|", " | ".join(cells), "|", flush=True)
