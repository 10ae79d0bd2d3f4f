"""Subsets that are small enough for the generated vocabulary, and the logits to expect of them."""

from dataclasses import replace
from functools import partial

import numpy as np

from localspec.models import generated
from localspec.models.generated.tokenizer import CONTROLS
from localspec.runtime import layout
from localspec.runtime.subset import choice
from testkit.models import reference
from testkit.models.heads import Case, assistant, dflash, eagle, mtp
from testkit.models.variants import split_off_mtp

BASE, PAGE = 32, 64
_PIECES = [*map(str.encode, CONTROLS), *(bytes([byte]) for byte in range(256)), b"ab"]


def shrink_subsets(monkeypatch, tolerated_misses=1.0):
    """Random text would otherwise be left to the whole layer."""
    monkeypatch.setattr(layout, "SUBSET_BASE", BASE)
    monkeypatch.setattr(layout, "SUBSET_PAGE", PAGE)
    monkeypatch.setattr(choice, "_TOLERATED_MISSES", tolerated_misses)


def in_subsets(case):
    """Expect no logit for a token outside the subset that a text gets when it is read at once."""

    def forward(states, text, draft):
        logits = case.forward(states, text, draft)
        pages = choice.Pages(_PIECES, range(len(CONTROLS)), BASE, PAGE)
        (follower := choice.Follower(pages)).follow(text)
        if follower.page is None:
            return logits
        is_in = np.isin(np.arange(len(logits)), [*pages.base, *follower.page])
        return np.where(is_in, logits, -np.inf)

    return replace(case, forward=forward)


def mtp_with_a_scaled_layer_of_its_own(folder):
    model, name = generated.target("qwen35", mtp_layers=1), "blk.4.nextn.shared_head_head"
    own, (bare, head) = model.weights["output"][::-1].copy(), split_off_mtp(model)
    head = head.changed(weights={name: own * 4, f"{name}.scale": np.float32([0.25])})
    head.write(folder / "mtp-m.gguf")
    forward = partial(reference.mtp, model.changed(weights={"output": own}))
    return Case(bare.write(folder / "m.gguf"), "mtp", forward)


def mtp_with_tied_embeddings(folder):
    model = generated.target("qwen35", mtp_layers=1)
    table = model.weights["output"]
    tied = model.changed(weights={"token_embd": table, "output": None})
    forward = partial(reference.mtp, model.changed(weights={"token_embd": table}))
    return Case(tied.write(folder / "m.gguf"), "mtp", forward)


HEADS = {
    "mtp": mtp,
    "mtp sidecar": partial(mtp, sidecar=True),
    "mtp of three layers": partial(mtp, architecture="hy_v3", layers=3),
    "mtp with a scaled layer of its own": mtp_with_a_scaled_layer_of_its_own,
    "mtp with tied embeddings": mtp_with_tied_embeddings,
    "assistant": assistant,
    "eagle3": eagle,
    "dflash": dflash,
}
