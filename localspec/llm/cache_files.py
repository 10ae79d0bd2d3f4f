"""A pair's KV caches on disk, so that a long chat goes on without a prefill.

They are a convenience: whatever goes wrong, the prompt is only prefilled as usual.
"""

import math
import shutil
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from localspec.engine.decoder import shared_prefix
from localspec.llm.pair import Pair
from localspec.reporting import MIB, Advance, Reporter
from localspec.runtime.context import Slot
from localspec.runtime.slot_file import SlotText, read_slot, write_slot
from localspec.store.files import Format, name_for, private_folder, replacing

_FORMAT, _INDEX = Format("localspec-chat-cache", 1, private=True), "index.json"
SHORTEST_PREFILL = 1.0  # seconds. A shorter one is not worth a file.
_ASSUMED_BYTES_A_SECOND = 500e6  # for the decision to write. Reading is timed.
_MARGIN = 2  # A prefill's time is estimated from short batches, which are slower than long ones.
_KEPT_CHATS, _SHARE_OF_FREE_DISK = 3, 0.1
_BLOCK = 16 * MIB


class _File(msgspec.Struct):
    text: SlotText
    checksum: int


class _Index(msgspec.Struct):
    subject: str
    seconds_a_token: float
    files: dict[str, _File]


def save_caches(
    pair: Pair, folder: Path, prompt: Sequence[int], seconds_a_token: float, reporter: Reporter
) -> None:
    """`prompt` begins as the next one will. The cache is cut to what that will share."""
    target = pair.slots[0]
    target.rewind(shared_prefix(target.tokens, prompt))  # A state that is read in cannot go back.
    slots = {key: slot for key, slot in pair.text_slots.items() if slot.tokens}
    size, seconds = sum(map(Slot.copy_size, slots.values())), len(target.tokens) * seconds_a_token
    if seconds < max(SHORTEST_PREFILL, _MARGIN * size / _ASSUMED_BYTES_A_SECOND):
        return
    try:
        _make_room(folder)
        if size > _SHARE_OF_FREE_DISK * shutil.disk_usage(folder).free:
            raise OSError("the disk has too little room")
        with reporter.task("Saving the chat's cache") as advance:
            files = {key: _write(slot, _path(folder, key), advance) for key, slot in slots.items()}
        index = _Index(_subject(pair), seconds_a_token, files)
        _FORMAT.write(folder / _INDEX, msgspec.to_builtins(index))
    except (OSError, KeyboardInterrupt):
        shutil.rmtree(folder, ignore_errors=True)


def restore_caches(
    pair: Pair, folder: Path, prompt: Sequence[int], reporter: Reporter
) -> float | None:
    """If the target's cache was restored, return the seconds that a token's prefill took."""
    try:
        index = msgspec.convert(_FORMAT.read(folder / _INDEX), _Index)
    except msgspec.ValidationError:
        return None
    (own, target), *drafts = pair.text_slots.items()
    if index.subject != _subject(pair) or own not in index.files:
        return None
    tokens = index.files[own].text.tokens
    shared = shared_prefix(tokens, prompt)
    shared *= shared == len(tokens) or not target.needs_checkpoints
    spared = shared - shared_prefix(target.tokens, prompt)
    if (seconds := spared * index.seconds_a_token) < SHORTEST_PREFILL:
        return None
    deadline = time.monotonic() + seconds / _MARGIN
    with reporter.task("Reading the chat's cache") as advance:
        if not _read(target, _path(folder, own), index.files[own], deadline, advance):
            return None
        for key, slot in drafts:
            if key in index.files:
                _read(slot, _path(folder, key), index.files[key], deadline, advance)
    return index.seconds_a_token


def _write(slot: Slot, path: Path, advance: Advance) -> _File:
    with replacing(path, private=True) as scratch:
        text = write_slot(slot, scratch)
    return _File(text, _checksum(path, math.inf, advance))


def _read(slot: Slot, path: Path, file: _File, deadline: float, advance: Advance) -> bool:
    """A damaged cache would change the answer. The check also brings the file into RAM."""
    with suppress(OSError):
        fits = len(file.text.tokens) < slot.capacity
        if fits and _checksum(path, deadline, advance) == file.checksum:
            return read_slot(slot, path, file.text)
    return False


def _checksum(path: Path, deadline: float, advance: Advance) -> int:
    """Give up as soon as the disk proves too slow to be done by the deadline."""
    checksum, size, started = 0, path.stat().st_size, time.monotonic()
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
            advance(done := file.tell() / size)
            if done < 1 and started + (time.monotonic() - started) / done > deadline:
                raise TimeoutError
    return checksum


def _make_room(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    others = sorted(private_folder(folder.parent).iterdir(), key=lambda it: -it.stat().st_mtime)
    for old in others[_KEPT_CHATS - 1 :]:
        shutil.rmtree(old, ignore_errors=True)
    private_folder(folder)


def _path(folder: Path, key: str) -> Path:
    return folder / f"{name_for(key)}.bin"


def _subject(pair: Pair) -> str:
    """This holds all that the numbers in a cache depend on, beside the model and the text."""
    projector = pair.plan.projector if pair.projector else None
    batch, images = pair.context.layout.batch, projector and projector.stamp.text
    return f"{pair.calibration.machine}, batches of {batch}, projector {images}"
