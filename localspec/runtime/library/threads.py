"""One pool of ggml's threads for a target and its drafters, which never compute at once.

Without a pool, a build that lacks OpenMP, as a Mac's does, starts its threads for every batch.
"""

import ctypes
from collections.abc import Collection

import llama_cpp

from localspec.runtime.library.symbols import bound

_MAX_THREADS = 512  # ggml's limit
_POINTER = ctypes.c_void_p


class _Parameters(ctypes.Structure):
    _fields_ = (
        ("cpus", ctypes.c_bool * _MAX_THREADS),
        ("threads", ctypes.c_int),
        ("priority", ctypes.c_int),
        ("polling", ctypes.c_uint32),
        ("is_strict", ctypes.c_bool),
        ("is_paused", ctypes.c_bool),
    )


class ThreadPool:
    def __init__(self, threads: int, cpus: Collection[int] = ()) -> None:
        """The threads stay on these logical processors, if any are given."""
        parameters = _Parameters()
        bound("ggml_threadpool_params_init", None, _POINTER, ctypes.c_int)(
            ctypes.byref(parameters), threads
        )
        parameters.cpus[:] = [cpu in cpus for cpu in range(_MAX_THREADS)]
        self._handle = bound("ggml_threadpool_new", _POINTER, _POINTER)(ctypes.byref(parameters))

    def attach(self, context: llama_cpp.llama_context_p) -> None:
        attach = bound("llama_attach_threadpool", None, _POINTER, _POINTER, _POINTER)
        attach(context, self._handle, self._handle)

    def close(self) -> None:
        """Call once, after closing the contexts."""
        bound("ggml_threadpool_free", None, _POINTER)(self._handle)
