"""ggml's backend registry: the devices that this build can use. The bindings leave it out."""

import ctypes
import functools
import os
from dataclasses import dataclass
from typing import Any

import llama_cpp

from localspec.runtime import native

_DISCRETE, _INTEGRATED = 1, 2  # ggml's device types
_POINTER = ctypes.c_void_p


@dataclass(frozen=True)
class Device:
    backend: str
    name: str
    integrated: bool
    total: int
    """For Metal this is its working-set limit. It is 0 if the device does not say."""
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
    """List those that llama.cpp spreads a model over, with their memory as at the first call."""
    native.start()
    count = bound("ggml_backend_dev_count", ctypes.c_size_t)
    get = bound("ggml_backend_dev_get", _POINTER, ctypes.c_size_t)
    describe = bound("ggml_backend_dev_get_props", None, _POINTER, _POINTER)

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


def backends() -> tuple[str, ...]:
    native.start()
    count = bound("ggml_backend_reg_count", ctypes.c_size_t)
    get = bound("ggml_backend_reg_get", _POINTER, ctypes.c_size_t)
    name = bound("ggml_backend_reg_name", ctypes.c_char_p, _POINTER)
    return tuple(_backend(name(get(index))) for index in range(count()))


def cpu_buffer_type() -> int:
    return int(bound("ggml_backend_cpu_buffer_type", _POINTER)())


def _device(properties: _Properties) -> Device:
    return Device(
        backend=_backend(properties.name),
        name=properties.description.decode(errors="replace"),
        integrated=properties.type == _INTEGRATED,
        total=properties.total,
        free=properties.free,
        bus_id=properties.bus_id.decode() if properties.bus_id else None,
    )


def _backend(name: bytes) -> str:
    return name.decode().rstrip("0123456789").replace("MTL", "Metal")


def bound(name: str, result: Any, *arguments: Any) -> Any:
    """Return a C function that the bindings leave out.

    It is found through libllama: the wheel has several copies of ggml, each with its own registry.
    """
    bindings = llama_cpp.llama_cpp
    libraries = [bindings._lib]
    if os.name == "nt":  # There a library does not answer for those that it links, nor has copies.
        load = llama_cpp._ctypes_extensions.load_shared_library
        libraries += [load(each, bindings._base_path) for each in ("ggml", "ggml-base", "ggml-cpu")]
    library = next(each for each in libraries if hasattr(each, name))
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))
