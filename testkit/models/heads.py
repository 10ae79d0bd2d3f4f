"""A generated target with a head of each kind, and the forward pass to hold it to."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from localspec.engine.spec_decode.policy import FixedPolicy
from localspec.models import generated
from localspec.models.convert.eagle_checkpoint import EagleCheckpoint
from localspec.models.convert.eagle_config import parse_config
from localspec.models.convert.safetensors import list_tensors
from localspec.models.generated.heads import TAPS
from localspec.models.generated.targets import WINDOW
from localspec.runtime.layout import SHORTLIST
from localspec.selftest.steering import text_of
from testkit.models import reference
from testkit.models.variants import Eagle, split_off_mtp
from testkit.pairs import load_pair
from testkit.steering import Watching, assert_plain, drafter_of, reply

NORMS_OF_3_1 = {"fc_norm": True, "norm_output": True}


@dataclass
class Case:
    target: object
    draft: object
    forward: object
    """From the target's states, a text and a draft to the logits."""
    taps: tuple = ()


def mtp(folder, architecture="qwen35", layers=1, *, sidecar=False):
    model = generated.target(architecture, mtp_layers=layers)
    if not sidecar:
        return Case(model.write(folder / "m.gguf"), "mtp", partial(reference.mtp, model))
    bare, head = split_off_mtp(model)
    head.write(folder / "mtp-m.gguf")
    return Case(bare.write(folder / "m.gguf"), "mtp", partial(reference.mtp, model))


def assistant(folder):
    model, head = generated.target("gemma4"), generated.assistant()

    def forward(states, text, draft):
        return reference.assistant(head, model, text, draft)

    return Case(model.write(folder / "m.gguf"), head.write(folder / "head.gguf"), forward)


def eagle(folder, architecture="llama", checkpoint=None, taps=TAPS, **options):
    model, head, path = generated.target(architecture), Eagle(**options), folder / "head.gguf"
    if checkpoint is None:
        head.as_gguf().changed({"target_layers": taps}).write(path)
    else:
        convert(head.write(folder / "head", checkpoint), path)
    taps = (2, 3, 3) if checkpoint == "original" else taps  # the usual ones, of six layers
    return Case(model.write(folder / "m.gguf"), path, partial(reference.eagle, head, model), taps)


def convert(folder, path):
    config = parse_config((folder / "config.json").read_text(), "config")
    checkpoint = EagleCheckpoint("head", config, list_tensors(folder / "model.safetensors"), "F32")
    checkpoint.write(path, 6, lambda done: None)


def dflash(folder, architecture="llama", version=1, *, window=False, mrope=False, from_anchor=None):
    model, head = generated.target(architecture), generated.dflash(version, mrope=mrope)
    head = head.changed({"sample_from_anchor": from_anchor})
    if window:
        head = head.changed(
            {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": [True, False]}
        )
    forward = partial(reference.dflash, head, model)
    return Case(model.write(folder / "m.gguf"), head.write(folder / "h.gguf"), forward, TAPS[::-1])


def load(case, **settings):
    settings = {"fit": False, "threads": 1, "length": 3} | settings
    return load_pair(case.target, case.draft, **settings)


def watch(pair):
    watcher = Watching(drafter_of(pair))
    # On a GPU, a seeded reply would take the other policy.
    pair.engine.policy, pair.engine.reproducible = FixedPolicy(3, None, [watcher]), None
    return watcher


def turn(pair, watcher, prompt, tokens=24):
    """The reply is written plainly first, so that the truth is known."""
    drafting, pair.engine.policy = pair.engine.policy, FixedPolicy()
    watcher.truth = [*prompt, *reply(pair, prompt, tokens).tokens]
    pair.engine.policy = drafting
    return reply(pair, prompt, tokens)


def errors_by_depth(case, seen):
    errors, longest = {}, []
    for text, draft, logits in reversed(seen):
        if text != longest[: len(text)]:
            longest, states = text, reference.target_states(case.target, text, case.taps)
        expected = case.forward(states, text, draft)
        if len(listed := logits[np.isfinite(logits)]) == SHORTLIST:  # The rest must be lower.
            logits, expected = (np.maximum(each, listed.min()) for each in (logits, expected))
        open_ = np.isnan(expected) | (logits == expected)
        error = np.abs(logits[~open_] - expected[~open_]).max(initial=0)
        errors[len(draft) + 1] = max(errors.get(len(draft) + 1, 0), error)
    return errors


def two_turns(case, margin=0, **settings):
    with load(case, **settings) as pair:
        watcher, prompt = watch(pair), text_of(140)
        first = turn(pair, watcher, prompt)
        later = [*prompt[:-4], *first.tokens[:9], *text_of(12, seed=1)]
        second = turn(pair, watcher, later)
        assert_plain(pair, prompt, first.tokens, margin)
        assert_plain(pair, later, second.tokens, margin)
    assert {len(step.accepted) for step in first.steps if step.drafted} >= {0, 1, 2, 3}
    return errors_by_depth(case, watcher.seen)
