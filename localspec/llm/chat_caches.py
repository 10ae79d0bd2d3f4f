"""A chat's caches on disk, so that a long chat goes on without a prefill.

They are a convenience: whatever goes wrong, the prompt is only prefilled as usual.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from localspec.engine.decoder import shared_prefix
from localspec.llm.caches.file import write_copy
from localspec.llm.caches.model_cache import CONVERSATION, best_file
from localspec.llm.pair import Pair
from localspec.reporting import Reporter
from localspec.store.files import private_folder

_KEPT_CHATS, _SHARE_OF_FREE_DISK = 3, 0.1


def save_caches(pair: Pair, folder: Path, prompt: Sequence[int], reporter: Reporter) -> None:
    """`prompt` begins as the next one will. Each cache is cut to what that will share."""
    for cache in (caches := pair.caches(0)):  # A state that is read in cannot go back.
        cache.rewind(shared_prefix(cache.slot.tokens, cache.own_text(prompt)))
    if not (caches := [cache for cache in caches if cache.is_worth_saving(0)]):
        return
    try:
        _make_room(folder)
        size = sum(cache.slot.copy_size() for cache in caches)
        if size > _SHARE_OF_FREE_DISK * shutil.disk_usage(folder).free:
            raise OSError("the disk has too little room")
        for cache in caches:
            with reporter.task("Saving the chat's cache") as advance:
                write_copy(cache.path_in(folder, "", CONVERSATION), cache.copy(), advance)
    except (OSError, KeyboardInterrupt):
        shutil.rmtree(folder, ignore_errors=True)


def restore_caches(pair: Pair, folder: Path, prompt: Sequence[int], reporter: Reporter) -> bool:
    """Say whether the target's cache was restored."""
    before = list(pair.slots[0].tokens)
    for cache in pair.caches(0):
        have = cache.usable(text := cache.own_text(prompt))
        if file := best_file(cache.files_in(folder, "", text), have):
            with reporter.task("Reading the chat's cache") as advance:
                if copy := file.read(have, advance):
                    cache.restore_file(file, copy)
    return pair.slots[0].tokens not in ([], before)


def _make_room(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    others = sorted(private_folder(folder.parent).iterdir(), key=lambda it: -it.stat().st_mtime)
    for old in others[_KEPT_CHATS - 1 :]:
        shutil.rmtree(old, ignore_errors=True)
    private_folder(folder)
