"""Default drafting against plain decoding, interleaved, and this machine's cost curve."""

import argparse
import time
from statistics import geometric_mean, median

from common import PROMPTS, ask, open_pair

from localspec.engine.decoder import feed
from localspec.engine.events import Statistics
from localspec.engine.scheduler import FixedScheduler

CURVE_ROWS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 32)
CURVE_DEPTH = 256


def cost_curve(context):
    """Milliseconds a step, by rows: the median of five."""
    context.rewind(0)
    list(feed(context, range(1000, 1000 + CURVE_DEPTH)))
    timings = {rows: [] for rows in CURVE_ROWS}
    for _ in range(5):
        for rows, taken in timings.items():
            started = time.perf_counter()
            context.decode(range(2000, 2000 + rows), rows)
            taken.append(1000 * (time.perf_counter() - started))
            context.rewind(CURVE_DEPTH)
    return {rows: round(median(taken)) for rows, taken in timings.items()}


def run_round(pair, number):
    """For each prompt, (plain, drafted). The two take turns to go first."""
    schedulers = FixedScheduler(), pair.engine.scheduler
    for index, prompt in enumerate(PROMPTS):
        finished = {}
        for scheduler in schedulers[:: 1 if (index + number) % 2 else -1]:
            pair.engine.scheduler = scheduler
            list(ask(pair, "Hi", max_tokens=1))  # leaves only the template's opening cached
            *_, finished[scheduler] = ask(pair, prompt["prompt"])
        yield tuple(finished[scheduler] for scheduler in schedulers)


def print_row(label, races):
    plain, drafted = ([race[side].statistics for race in races] for side in (0, 1))
    pairs = list(zip(plain, drafted, strict=True))
    cells = (
        label,
        f"{geometric_mean(each.tokens_per_second for each in plain):.1f}",
        f"{geometric_mean(b.tokens_per_second / a.tokens_per_second for a, b in pairs):.2f}",
        f"{geometric_mean(each.estimated_speedup for each in drafted):.2f}",
        f"{geometric_mean(a.seconds / b.seconds for a, b in pairs):.2f}",
        f"{Statistics.total(drafted).acceptance_rate or 0:.0%}",
        f"{sum(a.tokens == b.tokens for a, b in races)} of {len(races)}",
    )
    print("|", " | ".join(cells), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2-1.7b")
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()

    rounds = []
    for number in range(arguments.repeat):
        with open_pair(arguments.model) as pair:
            rounds.append(list(run_round(pair, number)))
            if number == 0:
                print(f"{pair.backend}; ms by rows: {cost_curve(pair.engine.target)}")
    print("| Prompt | Plain tok/s | Speed-up | Estimated | Whole request | Accepted | Identical |")
    for index, prompt in enumerate(PROMPTS):
        print_row(prompt["category"], [races[index] for races in rounds])
    for number, races in enumerate(rounds, 1):
        print_row(f"round {number}", races)
    print_row("all", [race for races in rounds for race in races])


if __name__ == "__main__":
    main()
