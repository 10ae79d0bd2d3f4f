"""The mean KL divergence of quantized models from the F16 one, on our kernels and on ggml's.

python -m benchmarks.divergence smollm2-360m:F16 smollm2-360m:Q4_K_M smollm2-360m:Q4_0
"""

import argparse
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.support.remote import Remote
from localspec.config import LoadConfig, Placement
from localspec.models.resolve import obtain
from localspec.plan.hardware.detect import detect
from localspec.runtime.context import Context
from localspec.runtime.layout import Layout
from localspec.runtime.model import Model
from localspec.ui.terminal.reporter import TerminalReporter

PASSAGE_TOKENS, BATCH = 256, 32
TEXTS = ["\n".join(topics.values()), Path(statistics.__file__).read_text(encoding="utf-8")]


class Scorer:
    def __init__(self, shards):
        self._model = Model(shards, Placement(0), name="the model")
        layout = Layout.choose(LoadConfig(ctx=PASSAGE_TOKENS, kv_type="f16"), BATCH, on_gpu=False)
        (self._slot,) = Context(self._model, layout, detect().threads).slots

    def log_probabilities(self, passage):
        """Passages come from Python's manual and from its source, by turns."""
        text, start = TEXTS[passage % 2], passage // 2 * 5000
        tokens = self._model.vocabulary.tokenize(text[start : start + 5000], parse_control=False)
        self._slot.rewind(0)
        batches = (tokens[at : at + BATCH] for at in range(0, PASSAGE_TOKENS, BATCH))
        logits = np.concatenate([self._slot.decode(each, BATCH).copy() for each in batches])
        logits -= logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True, dtype=float)).astype("f4")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("reference", help="the model in F16")
    parser.add_argument("quants", nargs="+", help="the same model, quantized")
    parser.add_argument("--passages", type=int, default=8)
    arguments = parser.parse_args()

    def scores(model, kernels):
        shards = obtain(model, TerminalReporter()).shards
        with Remote(kernels, Scorer, shards) as scorer:
            yield from map(scorer.log_probabilities, range(arguments.passages))

    def divergences(quant, kernels):
        pairs = zip(reference, scores(quant, kernels), strict=True)
        return np.concatenate([(np.exp(p) * (p - q)).sum(-1, dtype=float) for p, q in pairs])

    reference = list(scores(arguments.reference, "stock"))
    print("| | Stock | Ours | Ratio, with its standard error |")
    for quant in arguments.quants:
        stock, ours = (divergences(quant, kernels) for kernels in ("stock", "auto"))
        error = (ours - stock).std() / np.sqrt(len(ours)) / stock.mean()
        ratio = f"{ours.mean() / stock.mean():.3f} ± {error:.3f}"
        print(f"| {quant} | {stock.mean():.5f} | {ours.mean():.5f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
