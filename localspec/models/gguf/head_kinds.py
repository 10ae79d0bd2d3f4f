"""The kinds of draft head that a file can hold, and how its header tells them apart."""

from collections.abc import Sequence
from typing import Literal

from localspec.models.gguf.header import Header, Tensor

HeadKind = Literal["mtp", "eagle3", "dflash", "dspark", "lilicorr"]
MTP, EAGLE3, DFLASH, DSPARK = "mtp", "eagle3", "dflash", "dspark"
HEAD_TITLES = {MTP: "MTP", EAGLE3: "EAGLE-3", DFLASH: "DFlash", DSPARK: "DSpark",
               "lilicorr": "LiliCorr"}  # fmt: skip
ASSISTANT = "gemma4-assistant"  # Files of this architecture hold an MTP head.


def head_kind(header: Header, tensors: Sequence[Tensor]) -> str | None:
    """Return the kind, if the file is a draft head and nothing else."""
    names = [tensor.name for tensor in tensors]
    if any(".nextn." in name for name in names) and not any("blk.0." in name for name in names):
        return MTP
    if header.architecture != DFLASH:
        return {EAGLE3: EAGLE3, ASSISTANT: MTP}.get(header.architecture)
    if "markov_w1.weight" in names:
        return DSPARK
    is_lilicorr = "lilicorr.hidden_size" in header.metadata
    return "lilicorr" if is_lilicorr and "selector_hidden.weight" not in names else DFLASH
