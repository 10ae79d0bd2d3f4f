"""A slot's cache in a file, which llama.cpp streams without a second copy in RAM."""

import ctypes
import os
from pathlib import Path
from typing import NamedTuple

import llama_cpp

from localspec.runtime.batches.image_tokens import ImageSpans
from localspec.runtime.context import Slot


class SlotText(NamedTuple):
    """A slot knows this much about its text that llama.cpp does not store."""

    tokens: list[int]
    images: list[tuple[int, int, int]]
    reproducible_length: int


def write_slot(slot: Slot, path: Path) -> SlotText:
    slot.leave_branches()
    handle, no_tokens = slot.context.handle, (llama_cpp.llama_token * 1)()
    if not llama_cpp.llama_state_seq_save_file(handle, os.fsencode(path), slot.index, no_tokens, 0):
        raise OSError(f"llama.cpp cannot write {path}")
    return SlotText(list(slot.tokens), list(slot.images.spans), slot.reproducible_length)


def read_slot(slot: Slot, path: Path, text: SlotText) -> bool:
    """The file must be as `write_slot` left it. The slot is left empty if it is not taken."""
    slot.rewind(0)
    slot.context.latest = ()
    no_tokens, count = (llama_cpp.llama_token * 1)(), ctypes.pointer(ctypes.c_size_t())
    handle, name = slot.context.handle, os.fsencode(path)
    if not llama_cpp.llama_state_seq_load_file(handle, name, slot.index, no_tokens, 1, count):
        slot.rewind(0)
        return False
    slot.tokens[:], slot.images = text.tokens, ImageSpans(text.images)
    slot.reproducible_length = text.reproducible_length
    slot.checkpoint_prompt()  # A state or a window could not otherwise come back to here.
    return True
