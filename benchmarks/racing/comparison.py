"""A table of races: the first lane's speed over each other's, for each group of prompts."""

from collections import defaultdict
from statistics import geometric_mean

from benchmarks.racing.race import race

PLAIN = "plain decoding"
_PLAIN_TOKENS = 24  # A plain token costs the same whatever the text.


def race_cases(lanes, cases, sampling, *, remembers, check=lambda: None):
    """`check` is called after each race."""
    race(dict.fromkeys(lanes.values(), 4), cases[0].prompt[:8], sampling)
    for lane in lanes.values():
        lane.remembers = remembers
    print(
        "| Whole request (prefill, decoding) | Our prefill, decoding |",
        *(f"Over {name} |" for name in [*lanes][1:]),
    )
    groups = defaultdict(list)
    for group, prompt, most in cases:
        limits = {lane: _PLAIN_TOKENS if name == PLAIN else most for name, lane in lanes.items()}
        results = list(race(limits, prompt, sampling).values())
        check()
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
