"""What `fit` predicts, against the growth of peak resident memory with a full context.

    python -m benchmarks.memory smollm2-1.7b smollm2-135m --ctx 512 2048 8192

Each context runs in a process of its own, on the CPU. Growth counts from after the imports.
With --image, the target reads a photo of 12 million pixels first.
"""

import argparse

from localspec.reporting import MIB
from testkit.peak_memory import predicted_and_measured


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("--ctx", type=int, nargs="+", default=[512, 2048, 8192])
    parser.add_argument("--image", action="store_true")
    options = parser.parse_args()
    for context in options.ctx:
        predicted, measured = predicted_and_measured(
            options.target, options.draft, context, options.image
        )
        print(
            f"| {options.target} + {options.draft} | {context:,} | {predicted / MIB:,.0f} "
            f"| {measured / MIB:,.0f} | {predicted / measured - 1:+.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
