"""Whether verifying at one fixed width makes logits independent of the drafts, on this backend.

    LOCALSPEC_KERNELS=stock python fixed_width.py MODEL

One text is decoded twice in batches of four rows, with other numbers of them accepted. The rest are
wrong tokens. `replay.py --fixed-width` gives the cost.
"""

import argparse
import random
import statistics
from pathlib import Path

import numpy as np
from common import open_pair

from localspec.runtime.layout import CELL_STEP

WIDTH, PROMPT_TOKENS, TOKENS = (
    4,
    CELL_STEP - 32,
    CELL_STEP + 32,
)  # The cache's length changes in between.


def logits_by_position(slot, text, seed):
    chance, rows = random.Random(seed), []
    slot.rewind(0)
    for start in range(0, PROMPT_TOKENS, slot.max_batch):
        slot.decode(text[start : min(PROMPT_TOKENS, start + slot.max_batch)], 0)
    while (start := len(slot.tokens)) < len(text):
        right = text[start : start + chance.randint(1, WIDTH)]
        wrong = chance.choices(range(slot.vocabulary_size), k=WIDTH - len(right))
        rows.append(slot.decode([*right, *wrong], WIDTH)[: len(right)].copy())
        slot.rewind(start + len(right))
    return np.concatenate(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    with open_pair(parser.parse_args().model, "none") as pair:
        source = Path(statistics.__file__).read_text(encoding="utf-8")
        text = pair.vocabulary.tokenize(source, parse_control=False)[:TOKENS]
        first, second = (logits_by_position(pair.slots[0], text, seed) for seed in (1, 2))
        backend = pair.backend
    print(f"{backend}: {(first != second).any(axis=1).sum()} of {len(first)} rows differ.")


if __name__ == "__main__":
    main()
