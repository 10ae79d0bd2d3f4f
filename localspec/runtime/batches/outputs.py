"""Reading a context's results, which waits for the device. A view lasts until the next batch."""

import ctypes
import math
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from localspec.runtime.batches.scores import Logits, Scores, Shortlist


def view(pointer: Any, *shape: int, dtype: Any = np.float32) -> NDArray[Any]:
    """The values have four bytes each. `np.ctypeslib.as_array` would take several times as long."""
    memory: Any = (ctypes.c_char * (4 * math.prod(shape))).from_address(
        ctypes.addressof(pointer.contents)
    )
    return np.ndarray(shape, dtype, memory)


def logits_of(context: llama_cpp.llama_context_p, outputs: int, vocabulary: int) -> Logits:
    return view(llama_cpp.llama_get_logits(context), outputs, vocabulary)


def shortlist_of(context: llama_cpp.llama_context_p, row: int, vocabulary: int) -> Scores:
    """Copy it for a `row` of the batch. A backend that cannot rank so many logits gives all."""
    count = llama_cpp.llama_get_sampled_logits_count_ith(context, row)
    logits = view(llama_cpp.llama_get_sampled_logits_ith(context, row), count).copy()
    if count == vocabulary:
        return logits
    ids = view(llama_cpp.llama_get_sampled_candidates_ith(context, row), count, dtype=np.int32)
    return Shortlist(ids.copy(), logits, vocabulary)
