"""What GGUF file names say: the quant, the shard, and whether the file is a model at all."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from localspec.errors import SourceUnavailableError
from localspec.models.gguf.head_kinds import HEAD_TITLES

# Taken in this order when no quant is asked for.
DEFAULT_QUANTS = ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "Q4_0", "MXFP4", "Q4_K_S", "IQ4_XS",
                  "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")  # fmt: skip

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|(?:MX|NV)FP4)(?![A-Z0-9])"
)
_HEAD = f"(?:{'|'.join(HEAD_TITLES)})"
_HEAD_PREFIX = re.compile(rf"(?:^|/)({_HEAD})(?:(?<=dflash)2)?[-_/]")
_SIDECAR = re.compile(rf"mmproj|{_HEAD_PREFIX.pattern}")
_MENTIONS_DRAFT = re.compile(r"(?:^|[-_./])draft[-_./]", re.IGNORECASE)
# Inside a name, the word marks either a head or a whole model that contains one.
_MENTIONS_HEAD = re.compile(rf"[-_.](?:{_HEAD}\d?|draft)[-_.]", re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    shard = _SHARD.search(name)
    if shard is None or int(shard[2]) == 0:
        return [name]
    before, after = name[: shard.start(1)], name[shard.end(1) :]
    return [f"{before}{index:05}{after}" for index in range(1, int(shard[2]) + 1)]


def model_stem(name: str) -> str:
    return PurePosixPath(_SHARD.sub("", name)).stem


def quant_tag(name: str) -> str | None:
    tags: list[str] = _QUANT.findall(name.upper())
    return _plain_spelling(tags[-1]) if tags else None


def quant_spellings(quant: str) -> tuple[str, str]:
    """A tag such as Q4_K_M also means Unsloth's UD-Q4_K_M, where that is all there is."""
    tag = _plain_spelling(quant.upper())
    return tag, f"UD-{tag}"


def _plain_spelling(tag: str) -> str:
    return tag.removesuffix("_MOE").replace("FP16", "F16").replace("FP32", "F32")


def model_name(file_name: str, reference: str | None, *, is_head: bool) -> str:
    """Return the name that is shown, and that measured speeds are stored under."""
    if reference and not (is_head and is_gguf_name(reference)):
        return reference.split("/", 1)[-1]
    return model_stem(file_name)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def stays_inside(name: str) -> bool:
    """Say whether a name from the Hub, joined to a folder, stays inside it on every system."""
    return not re.search(r"[\\:\0]", name) and all(part.strip(". ") for part in name.split("/"))


def draft_kind_by_name(name: str) -> str | None:
    """Return the kind of head that a sidecar's name announces, or "model" for a draft model."""
    if not is_gguf_name(name) or is_projector_name(name):
        return None
    if head := _HEAD_PREFIX.search(name.lower()):
        return head[1]
    return "model" if _MENTIONS_DRAFT.search(name) else None


def mtp_sidecars(names: Iterable[str]) -> list[str]:
    """List the first shard of each, with the usual quant for a head first."""
    firsts = {shard_names(name)[0] for name in names if draft_kind_by_name(name) == "mtp"}
    order = ("Q8_0", *DEFAULT_QUANTS)
    return sorted(firsts, key=lambda name: ((*order, quant_tag(name)).index(quant_tag(name)), name))


def is_projector_name(name: str) -> bool:
    return is_gguf_name(name) and "mmproj" in name.lower()


def converted_projector(model: Path) -> Path:
    return model.with_suffix(".mmproj.gguf")


def best_projector(names: Iterable[str]) -> str | None:
    """Every backend runs 16-bit floats well, and an encoder suffers from fewer bits."""
    order = ("F16", "BF16", "Q8_0")
    projectors = sorted(filter(is_projector_name, names))
    return min(
        projectors, key=lambda it: (*order, quant_tag(it)).index(quant_tag(it)), default=None
    )


def choose_files(repo: str, names: Iterable[str], selector: str | None) -> list[str]:
    ggufs = sorted(name for name in names if is_gguf_name(name))
    if selector and is_gguf_name(selector):
        matches = [name for name in ggufs if name == selector]
        matches = matches or [name for name in ggufs if name.lower() == selector.lower()]
        if not matches:
            raise SourceUnavailableError(f"{repo} has no file {selector}.", _offer(repo, ggufs))
    else:
        matches = _with_quant(repo, ggufs, selector)
    shards = shard_names(matches[0])
    if missing := [shard for shard in shards if shard not in ggufs]:
        raise SourceUnavailableError(
            f"{repo} lacks the shard {missing[0]}.", "Choose another quant or repository."
        )
    return shards


def _with_quant(repo: str, ggufs: list[str], quant: str | None) -> list[str]:
    # A repository may be a head's own.
    models = _models(ggufs) or [name for name in ggufs if draft_kind_by_name(name)]
    if not models:
        raise SourceUnavailableError(
            f"{repo} holds no GGUF model.", "Look for a repository whose name ends in -GGUF."
        )
    for tag in quant_spellings(quant) if quant else DEFAULT_QUANTS:
        if matches := [name for name in models if quant_tag(name) == tag]:
            break
    else:
        if quant:
            raise SourceUnavailableError(f"{repo} has no {quant} file.", _offer(repo, ggufs))
        matches = models
    matches = [name for name in matches if quant and quant.upper() in name.upper()] or matches
    matches = [name for name in matches if not _MENTIONS_HEAD.search(name)] or matches
    if len({model_stem(name) for name in matches}) > 1:
        raise SourceUnavailableError(
            f"Several files of {repo} match: {', '.join(matches)}.",
            f"Name one, as in {repo}:{matches[0]}",
        )
    # Some repositories hold one model both whole and split.
    return sorted(matches, key=lambda name: len(shard_names(name)))


def _models(ggufs: list[str]) -> list[str]:
    firsts = dict.fromkeys(shard_names(name)[0] for name in ggufs)
    return [name for name in firsts if not is_sidecar(name)]


def is_sidecar(name: str) -> bool:
    # "imatrix" beside a quant describes a model; alone it is the matrix itself.
    lower = name.lower()
    return bool(_SIDECAR.search(lower)) or ("imatrix" in lower and quant_tag(name) is None)


def _offer(repo: str, ggufs: list[str]) -> str:
    choices = dict.fromkeys(quant_tag(name) or name for name in _models(ggufs))
    return f"Choose from: {', '.join(choices)}." if choices else f"See the files of {repo}."
