"""Draft heads as candidates, so that their memory can be counted."""

from msgspec.structs import replace

from localspec.errors import LocalspecError
from localspec.models.catalog import Head
from localspec.models.reference import parse_named
from localspec.models.resolve import catalog_entry, where_to_look
from localspec.models.shape import Cache
from localspec.plan.candidate import Candidate
from localspec.plan.drafting import MTP
from localspec.plan.memory.weights import Weights
from localspec.reporting import GIB

ROLLBACK_SNAPSHOTS = 3
"""Of a hybrid target's recurrent state: one for each token that a head drafts."""

_BLOCK_HEAD_CACHE = Cache(layers=5, kv_heads=8, head_size=128)  # the largest published


def known_heads(target: Candidate) -> list[Head]:
    """The catalog's, best first. One inside the model's files must be in these very files."""
    entry = catalog_entry(target.reference)
    heads = [head for head in entry.heads if head.file] if entry else []
    if target.gguf:
        is_inside = target.gguf.has_mtp_head
    else:
        repo = where_to_look(parse_named(target.reference))[1][0].repo
        is_inside = entry is not None and Head("mtp", repo) in entry.heads
    return [Head("mtp", target.model), *heads] if is_inside else heads


def find_head(target: Candidate, choice: str) -> Candidate | None:
    """The head that a --draft value names, if it names one."""
    for head in known_heads(target):
        if choice.lower() == head.reference.lower() or choice.lower() == head.kind == MTP:
            return head_candidate(head, target)
    if choice.lower() == MTP:
        raise LocalspecError(
            f"No MTP head is known for {target.name}.", "`localspec drafts` lists its drafters."
        )
    return None


def head_candidate(head: Head, target: Candidate) -> Candidate:
    if head.kind in ("dflash", "dspark"):
        caches = [_BLOCK_HEAD_CACHE]
    else:  # one layer like the target's full ones
        caches = [replace(cache, layers=1) for cache in target.shape.caches[:1] if head.own_cache]
    shape = replace(target.shape, layers=1, caches=tuple(caches), recurrent=None, per_layer_width=0)
    size = round(head.gib * GIB) if head.file else target.weights.unused
    weights = Weights(inputs=0, layers=(size,), experts=(0,), output=0)
    return Candidate(head.repo, "", head.kind, head.reference, shape, weights, head_kind=head.kind)
