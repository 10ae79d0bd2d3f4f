"""An MTP head's step with its subset, against the same head with the whole output layer.

    python -m benchmarks.subset.step FOLDER

The model is the generated hybrid of `benchmarks.full_size`, with Qwen3.5 9B's dimensions and its
248,320 tokens. The two heads take turns at short replies, and time their own proposals.
"""

import argparse
import random
import statistics
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.full_size import COMMON_TOKENS, write_model
from localspec.engine.spec_decode.policy import FixedPolicy
from localspec.llm.loader import DraftLoader
from localspec.models.generated.tokenizer import TOKENS
from localspec.reporting import Reporter
from testkit.pairs import load_pair
from testkit.scripted import Outcome

DRAFT_TOKENS, PROMPT_TOKENS, REPLY_TOKENS = 3, 16, 8


class Timings(list):
    """This stands in for a head's running estimate, and keeps each timing."""

    seconds = 0.0
    observe = list.append


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for a model of 6 GB")
    parser.add_argument("--small", action="store_true", help="four layers, and the same head")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    path = write_model(options.folder, "qwen3.5-9b", small=options.small, mtp_layers=1)
    flags = {"length": DRAFT_TOKENS, "threads": options.threads}
    with load_pair(path, "mtp", **flags) as pair, ExitStack() as resources:
        (spec,), (with_subset,) = pair.plan.drafters.specs, pair.neural_drafters
        assert spec.wiring.layout(pair.context.layout).subset, "The vocabulary is too small."
        loader = DraftLoader(pair.plan, pair.context, None, Reporter(), resources, pair._pool)
        (whole,) = replace(spec, wiring=replace(spec.wiring, subset=None)).build("whole", loader)
        heads = {"whole layer": whole.drafter, "subset": with_subset}
        pair.engine.reproducible = None
        for head in heads.values():
            head._first_cost, head._later_cost = Timings(), Timings()
        for seed in range(options.rounds):
            prompt = random.Random(seed).sample(range(len(TOKENS), COMMON_TOKENS), PROMPT_TOKENS)
            for head in heads.values():
                pair.slots[0].rewind(0)  # A cached prompt would give the second head other batches.
                pair.engine.policy = FixedPolicy(DRAFT_TOKENS, None, [head])
                Outcome(pair.engine, prompt, max_tokens=REPLY_TOKENS)
        for name, cost in (("first", "_first_cost"), ("later", "_later_cost")):
            before, after = (statistics.median(getattr(head, cost)) for head in heads.values())
            print(
                f"A draft's {name} token: {1000 * before:.2f} ms with the whole layer, and "
                f"{1000 * after:.2f} ms with the subset, or {after / before:.2f} of that"
            )


if __name__ == "__main__":
    main()
