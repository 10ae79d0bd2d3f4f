"""llama.cpp's process-wide state: start-up, its log and its devices."""

import ctypes
import functools
import logging
from collections import deque

import llama_cpp
from llama_cpp import _ggml

VERSION: str = llama_cpp.__version__

_ERROR_LEVEL = 4  # ggml's number; llama_cpp's own logger has the levels in another order
_GPU_DEVICE_TYPES = (1, 2)  # discrete and integrated

log = logging.getLogger("localspec.llama")
_errors: deque[str] = deque(maxlen=32)


def _on_log(level: int, text: bytes, _user_data: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == _ERROR_LEVEL:
        _errors.append(line)
    log.debug("%s", line)


_log_callback = llama_cpp.llama_log_callback(_on_log)  # must outlive every native call


@functools.cache
def start() -> None:
    llama_cpp.llama_log_set(_log_callback, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


def take_error() -> str:
    """The first error logged since the last call. Later ones only repeat that it failed."""
    first = _errors[0] if _errors else "no reason given"
    _errors.clear()
    return first.split(": ", 1)[-1].removeprefix("error loading model: ").rstrip(".")


@functools.cache
def gpus() -> tuple[str, ...]:
    """The GPUs that this build can use, such as "CUDA NVIDIA GeForce RTX 4090"."""
    start()
    registry = _ggml.libggml
    base = llama_cpp._ctypes_extensions.load_shared_library("ggml-base", _ggml.libggml_base_path)
    pointer, text = ctypes.c_void_p, ctypes.c_char_p
    count = ctypes.CFUNCTYPE(ctypes.c_size_t)(("ggml_backend_dev_count", registry))
    get = ctypes.CFUNCTYPE(pointer, ctypes.c_size_t)(("ggml_backend_dev_get", registry))
    kind = ctypes.CFUNCTYPE(ctypes.c_int, pointer)(("ggml_backend_dev_type", base))
    name = ctypes.CFUNCTYPE(text, pointer)(("ggml_backend_dev_name", base))
    description = ctypes.CFUNCTYPE(text, pointer)(("ggml_backend_dev_description", base))

    found = []
    for device in map(get, range(count())):
        backend = name(device).decode().rstrip("0123456789").replace("MTL", "Metal")
        if kind(device) in _GPU_DEVICE_TYPES:
            found.append(f"{backend} {description(device).decode(errors='replace')}")
    return tuple(found)
