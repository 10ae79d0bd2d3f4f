"""The C functions of llama.cpp and ggml that the bindings leave out."""

import ctypes
import functools
import os
from typing import Any

import llama_cpp


def bound(name: str, result: Any, *arguments: Any) -> Any:
    address = address_of(name)
    assert address, f"llama.cpp lacks {name}"
    return ctypes.CFUNCTYPE(result, *arguments)(address)


def address_of(name: str) -> int | None:
    functions = (getattr(each, name) for each in _libraries() if hasattr(each, name))
    return ctypes.cast(next(functions, 0), ctypes.c_void_p).value


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    """ggml is found through libllama: the wheel has several copies, each with its own registry."""
    bindings = llama_cpp.llama_cpp
    libraries = [bindings._lib]
    if os.name == "nt":  # There a library does not answer for those that it links, nor has copies.
        load = llama_cpp._ctypes_extensions.load_shared_library
        libraries += [load(each, bindings._base_path) for each in ("ggml", "ggml-base", "ggml-cpu")]
    return libraries
