"""A generated target with a head of each kind, and the forward pass to hold it to."""

from dataclasses import dataclass
from functools import partial

from localspec.models.convert.eagle_checkpoint import EagleCheckpoint
from localspec.models.convert.eagle_config import parse_config
from localspec.models.convert.safetensors import list_tensors
from testkit import generated, reference
from testkit.generated import TAPS, Eagle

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
    bare, head = generated.split_off_mtp(model)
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


def dflash(folder, architecture="llama", version=1, **options):
    model, head = generated.target(architecture), generated.dflash(version, **options)
    forward = partial(reference.dflash, head, model)
    return Case(model.write(folder / "m.gguf"), head.write(folder / "h.gguf"), forward, TAPS[::-1])
