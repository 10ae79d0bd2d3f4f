"""Subsets that are small enough for the generated vocabulary, and the logits to expect of them."""

import re
from ctypes import c_size_t, c_void_p
from dataclasses import replace
from functools import partial

import numpy as np
from msgspec import structs

from localspec.models import generated
from localspec.models.generated.targets import SHAPES
from localspec.models.generated.tokenizer import CONTROLS
from localspec.plan.memory.footprint import subset_bytes
from localspec.plan.memory.sizer import BufferSizer
from localspec.reporting import MIB
from localspec.runtime import layout
from localspec.runtime.library import native
from localspec.runtime.library.symbols import bound
from localspec.runtime.subset import choice
from localspec.selftest.steering import text_of
from testkit.models import reference
from testkit.models.heads import Case, assistant, dflash, eagle, load, mtp, watch
from testkit.models.variants import split_off_mtp
from testkit.pairs import resolved
from testkit.steering import drafter_of, reply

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


def mtp_with_a_large_vocabulary(folder):
    """It gets a subset of the real size."""
    shape = structs.replace(SHAPES["hy_v3"], vocabulary=124_000)
    return generated.target("hy_v3", mtp_layers=1, shape=shape).write(folder / "m.gguf")


def planned_and_allocated(path, **flags):
    """Return the bytes of a head's graph and tables on its device, after a reply."""
    with load(Case(path, "mtp", None), **flags) as pair:
        (spec,), plan, head = pair.plan.drafters.specs, pair.plan, drafter_of(pair)._head._context
        with BufferSizer() as sizer:
            dry = sizer.head_buffers(plan.target, spec, pair.context.layout, plan.machine)
        watch(pair)
        reply(pair, text_of(40), 6)
        tables = head.editor.tables
        size_of = bound("ggml_backend_buffer_get_size", c_size_t, c_void_p)
        in_tables = sum(size_of(each.contents.buffer) for each in (tables.base, *tables.ids[:1]))
        with native.captured_log() as log:  # llama.cpp tells what a buffer has grown to.
            pair.use(resolved(pair.target, "none"))
    graph = re.search(r"~llama_context.* compute buffer size (?:is|of) +([\d.]+)", "\n".join(log))
    return dry.compute + subset_bytes(head.layout), float(graph[1]) * MIB + in_tables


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
