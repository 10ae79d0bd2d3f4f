"""The hard cases: a useless draft, one that costs too much, and a long prompt."""

import argparse
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
from common import GREEDY, PROMPTS, REPLY_TOKENS, encode, open_pair
from race import Localspec, race

from localspec.models.resolve import obtain
from localspec.reporting import Reporter

LONG_PROMPT_TOKENS = 4000


def write_useless_draft(path):
    """SmolLM2 135M with its embeddings shuffled, so that it speaks another language."""
    shutil.copy(obtain("smollm2-135m:Q4_0", Reporter()).shards[0], path)
    table = next(t for t in gguf.GGUFReader(path, "r+").tensors if t.name == "token_embd.weight")
    table.data[:] = np.random.default_rng(0).permutation(table.data)
    return str(path)


def bad_drafts(model, expensive, cases):
    """A bad draft runs without lookup to make up for it. Nothing is learned beforehand."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        drafts = ("none", write_useless_draft(folder / "useless.gguf"), expensive, "auto")
        lanes = [Localspec(stack.enter_context(open_pair(model, draft))) for draft in drafts]
        print("| Tokens/s (whole request) against plain | Useless | Expensive | No flags |")
        for case in cases:
            limits = dict.fromkeys(lanes, REPLY_TOKENS)
            plain, *others = race(limits, encode(lanes[0].pair, case), GREEDY).values()
            cells = (
                f"{each.rate / plain.rate:.3f} ({each.speedup_over(plain):.3f}) |"
                for each in others
            )
            print(f"| {case['category']} |", *cells, flush=True)


def long_prompt(model):
    """The target reads the prompt the same way in both lanes, so both are charged plain's time."""
    with open_pair(model, "none") as alone, open_pair(model) as drafting:
        vocabulary, lanes = alone.vocabulary, [Localspec(alone), Localspec(drafting)]
        manual = vocabulary.tokenize("\n".join(topics.values()), parse_control=False)
        text = "".join(map(vocabulary.spelling, manual[: LONG_PROMPT_TOKENS - 45]))
        prompt = encode(
            alone, {"prompt": f"{text}\n\nExplain all of this to a beginner, at length."}
        )
        prefill = race(dict.fromkeys(lanes, 1), prompt, GREEDY)[lanes[0]].seconds
        drafting.rewind_drafts(0)
        plain, ours = race(dict.fromkeys(lanes, REPLY_TOKENS), prompt, GREEDY).values()
    print(
        f"{len(prompt):,} + {ours.tokens} tokens in {prefill:.0f} + {ours.seconds:.0f} s: "
        f"whole request {(prefill + plain.seconds_for(ours.tokens)) / (prefill + ours.seconds):.3f}"
        f", tokens/s {ours.rate / plain.rate:.3f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--expensive", default="smollm2-360m:F16")
    parser.add_argument("--every", type=int, default=2, help="take every nth of the eight prompts")
    arguments = parser.parse_args()
    bad_drafts(arguments.model, arguments.expensive, PROMPTS[:: arguments.every])
    long_prompt(arguments.model)


if __name__ == "__main__":
    main()
