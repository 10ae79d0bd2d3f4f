"""Find llama-server's best speculative setting for a target, as an expert would: in stages."""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean

from common import GREEDY, PROMPTS, REPLY_TOKENS, WARM, encode, open_pair, server_flags
from llama_server import Server
from race import race

DRAFTS = ("smollm2-135m:Q4_0", "smollm2-135m:Q8_0")
NO_FLASH, UNMAPPED = {"flash-attn": "off"}, {"load-mode": "none"}
# Tried last, on the winner alone: servers that do not map the model cannot share its memory.
RUNTIMES = [{}, NO_FLASH, UNMAPPED, NO_FLASH | UNMAPPED]


def draft(length, p_min=0.0, n_min=0):
    return {
        "spec-type": "draft-simple",
        "model-draft": DRAFTS[0],
        "spec-draft-n-max": length,
        "spec-draft-n-min": n_min,
        "spec-draft-p-min": p_min,
    }


def ngram(n, m, kind="ngram-simple"):
    return {"spec-type": kind, f"spec-{kind}-size-n": n, f"spec-{kind}-size-m": m}


def both(first, second):
    return first | second | {"spec-type": f"{first['spec-type']},{second['spec-type']}"}


def probabilistic(setting):
    return setting | {"spec-draft-sampling": "probabilistic"}


MODEL_SETTINGS = [
    *(draft(3), draft(5), draft(7)),
    *(draft(3, 0.3, n_min=3), draft(3, 0.7), draft(7, 0.4), draft(15, 0.7)),
]
NGRAM_SETTINGS = [
    *(ngram(3, 3), ngram(3, 7), ngram(6, 15), ngram(3, 7, "ngram-map-k")),
    {"spec-type": "ngram-mod"},
]


class Tuner:
    def __init__(self, model):
        with open_pair(model, "none") as pair:
            self._path, self._threads = pair.target.shards[0], pair.plan.machine.threads
            self._prompts = [encode(pair, case) for case in PROMPTS[::2]]

    def ranked(self, settings, sampling=GREEDY):
        """The fastest first."""
        settings = [each for index, each in enumerate(settings) if each not in settings[:index]]
        with ExitStack() as stack:
            servers = [
                stack.enter_context(Server(self._path, server_flags(setting), self._threads))
                for setting in settings
            ]
            race(dict.fromkeys(servers, 2), self._prompts[0][:8], sampling)
            limits = dict.fromkeys(servers, REPLY_TOKENS)
            races = [race(limits, prompt, sampling) for prompt in self._prompts]
        rates = [geometric_mean(each[server].rate for each in races) for server in servers]
        ranking = sorted(zip(rates, settings, strict=True), key=lambda each: -each[0])
        for rate, setting in ranking:
            print(f"{rate:6.1f} tok/s", *(f"--{flag} {value}" for flag, value in setting.items()))
        print(flush=True)
        return [setting for _, setting in ranking]

    def with_a_draft(self):
        """Return the best greedy setting, and the best at temperature 0.8."""
        alone = self.ranked(MODEL_SETTINGS + NGRAM_SETTINGS)
        model = next(setting for setting in alone if setting in MODEL_SETTINGS)
        combined = [both(ngram(n, m), model) for n, m in ((3, 3), (4, 7), (7, 7), (8, 15))]
        best = self.ranked([alone[0], *combined])[0]
        drafting = best if "model-draft" in best else model
        best = self.ranked([best, drafting | {"model-draft": DRAFTS[1]}])[0]
        drafting = best if "model-draft" in best else model
        return best, self.ranked([best, probabilistic(drafting), probabilistic(draft(3))], WARM)[0]

    def tune(self, has_draft):
        best, warm = (
            self.with_a_draft() if has_draft else self.ranked([{}, *NGRAM_SETTINGS])[:1] * 2
        )
        variants = [best | runtime for runtime in RUNTIMES]
        runtime = RUNTIMES[variants.index(self.ranked(variants)[0])]
        return {"greedy": best | runtime, "warm": warm | runtime}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True, help="for versus_server.py")
    parser.add_argument("--no-draft", action="store_true", help="for a family without one")
    arguments = parser.parse_args()
    tuned = Tuner(arguments.model).tune(has_draft=not arguments.no_draft)
    arguments.out.write_text(json.dumps(tuned, indent=1))


if __name__ == "__main__":
    main()
