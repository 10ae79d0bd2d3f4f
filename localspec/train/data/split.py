"""What --data holds, as prompts to learn from and prompts to hold out."""

import hashlib
import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.reporting import Reporter
from localspec.train.data.sources import Source, file_sources, folder_sources

FEWEST_PROMPTS = 20
_MOST_SOURCES = 50_000  # More than a GPU answers in hours. It bounds memory.
_FEWEST_HELD_OUT, _MOST_HELD_OUT, _HELD_OUT_SHARE = 4, 48, 0.1


@dataclass(frozen=True)
class Data:
    """Each part is shuffled, in an order that follows from the texts alone."""

    training: list[Source]
    held_out: list[Source]
    digest: str


def read_data(path: Path, system: str | None, reporter: Reporter) -> Data:
    found = folder_sources(path, reporter) if path.is_dir() else file_sources(path)
    if system is not None:
        found = (source._replace(case=source.case.with_system(system)) for source in found)
    sources = _shuffled(found, reporter)
    count = sum(len(source.case.turns) for source in sources)
    if count < FEWEST_PROMPTS or len(sources) < 2:
        what = "prompt or passage" if path.is_dir() else "prompt"
        many = "prompts or passages" if path.is_dir() else "prompts"
        raise LocalspecError(
            f"{path} holds {count} different {what if count == 1 else many}"
            f"{', all in one conversation' * (count >= FEWEST_PROMPTS)}.",
            f"Training needs at least {FEWEST_PROMPTS}, some of which are held out. Add more, or "
            "give a folder of your source files or text.",
        )
    digest = hashlib.sha256(b"".join(map(_key, sources))).hexdigest()
    held_out = _to_hold_out(sources)
    return Data([each for each in sources if each not in held_out], held_out, digest)


def _shuffled(sources: Iterator[Source], reporter: Reporter) -> list[Source]:
    """Drop repeats. If there are too many, those with the greatest hashes are a fair sample."""
    kept, hashes, is_cut = dict[bytes, Source](), list[bytes](), False
    for source in sources:
        if (key := _key(source)) not in kept:
            kept[key] = source
            heapq.heappush(hashes, key)
        if len(kept) > _MOST_SOURCES:
            del kept[heapq.heappop(hashes)]
            is_cut = True
    if is_cut:
        reporter.notice(f"Using a sample of {_MOST_SOURCES:,} prompts.")
    return [kept[key] for key in sorted(kept)]


def _to_hold_out(sources: list[Source]) -> list[Source]:
    wanted = min(_MOST_HELD_OUT, round(_HELD_OUT_SHARE * len(sources)))
    wanted = max(wanted, min(_FEWEST_HELD_OUT, len(sources) // 2))
    families: dict[str, list[Source]] = {}
    for source in sources:
        families.setdefault(source.family, []).append(source)
    chosen: list[Source] = []
    for family in families.values():
        if len(family) <= min(wanted - len(chosen), max(1, wanted // 2)):
            chosen += family
    others = (source for source in sources if source not in chosen)
    return chosen + [next(others) for _ in range(wanted - len(chosen))]


def _key(source: Source) -> bytes:
    return hashlib.sha256(ascii((source.case.history, source.case.turns)).encode()).digest()
