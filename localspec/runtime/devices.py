"""ggml's backend registry: the devices that this build can use. The bindings leave it out."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

import llama_cpp
from llama_cpp import _ggml

from localspec.runtime import native

_DISCRETE, _INTEGRATED = 1, 2  # ggml's device types
_POINTER = ctypes.c_void_p


@dataclass(frozen=True)
class Device:
    backend: str
    """Such as CUDA, Metal or Vulkan."""
    name: str
    integrated: bool
    total: int
    """For Metal, its working-set limit. 0 if the device does not say."""
    free: int
    bus_id: str | None = None


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("free", ctypes.c_size_t),
        ("total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("bus_id", ctypes.c_char_p),
        ("capabilities", ctypes.c_bool * 16),  # five at present
    )


@functools.cache
def gpus() -> tuple[Device, ...]:
    """Those that llama.cpp spreads a model over, with their memory as it was at the first call."""
    native.start()
    count = ctypes.CFUNCTYPE(ctypes.c_size_t)(("ggml_backend_dev_count", _ggml.libggml))
    get = ctypes.CFUNCTYPE(_POINTER, ctypes.c_size_t)(("ggml_backend_dev_get", _ggml.libggml))
    describe = _base_function("ggml_backend_dev_get_props", None, _POINTER, _POINTER)

    found: dict[str, Device] = {}
    for index in range(count()):
        properties = _Properties()
        describe(get(index), ctypes.byref(properties))
        if properties.type in (_DISCRETE, _INTEGRATED):
            device = _device(properties)
            found.setdefault(device.bus_id or str(index), device)  # Two backends may see one card.
    discrete = [device for device in found.values() if not device.integrated]
    return tuple(discrete or found.values())


def gpu_names() -> tuple[str, ...]:
    return tuple(f"{device.backend} {device.name}" for device in gpus())


def cpu_buffer_type() -> int:
    return int(_base_function("ggml_backend_cpu_buffer_type", _POINTER)())


def _device(properties: _Properties) -> Device:
    return Device(
        backend=properties.name.decode().rstrip("0123456789").replace("MTL", "Metal"),
        name=properties.description.decode(errors="replace"),
        integrated=properties.type == _INTEGRATED,
        total=properties.total,
        free=properties.free,
        bus_id=properties.bus_id.decode() if properties.bus_id else None,
    )


def _base_function(name: str, result: Any, *arguments: Any) -> Any:
    base = llama_cpp._ctypes_extensions.load_shared_library("ggml-base", _ggml.libggml_base_path)
    return ctypes.CFUNCTYPE(result, *arguments)((name, base))
