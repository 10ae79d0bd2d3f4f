"""The planner's formulas against published logs and scoreboards. Nothing is loaded or timed.

python -m benchmarks.accuracy
"""

from testkit.accuracy import LOGS, memory_errors, speed_errors


def main():
    print("| Log | Cache | Recurrent state | MTP cache | Total |\n|---|---|---|---|---|")
    for log in LOGS:
        errors = memory_errors(log)
        names = ("kv", "recurrent", "mtp_kv", "total")
        cells = (f"{errors[name]:+z.1%}" if name in errors else "" for name in names)
        print(f"| {log['name']} | {' | '.join(cells)} |")

    worst = {device: max(errors, key=abs) for device, errors in speed_errors().items()}
    every = sorted(abs(error) for errors in speed_errors().values() for error in errors)
    missed = [f"{device} {error:+.0%}" for device, error in worst.items() if abs(error) > 0.25]
    print(f"\n{len(worst) - len(missed)} of {len(worst)} devices have every score within 25%.")
    print(f"The median error of {len(every)} scores is {every[len(every) // 2]:.0%}.")
    print(f"The worst scores of the others: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
