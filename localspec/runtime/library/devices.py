"""ggml's backend registry: the devices that this build can use. The bindings leave it out."""

import ctypes
import functools
import importlib
from dataclasses import dataclass

from localspec.runtime.library import native
from localspec.runtime.library.symbols import bound

_CPU, _DISCRETE, _INTEGRATED = 0, 1, 2  # ggml's device types
_POINTER = ctypes.c_void_p
_EXTENSIONS = {  # by ggml's names, with NumPy's
    "avx2": "AVX2",
    "avx512": "AVX512F",
    **{f"avx512_{name}": f"AVX512{name.upper()}" for name in ("vbmi", "vnni", "bf16")},
}


@dataclass(frozen=True)
class Device:
    backend: str
    name: str
    integrated: bool
    total: int
    """For Metal this is its working-set limit. It is 0 if the device does not say."""
    free: int
    bus_id: str | None = None
    handle: int = 0

    @property
    def label(self) -> str:
        return f"{self.backend} {self.name}"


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
    """List this machine's devices that can hold a model, with their memory at the first call."""
    native.start()
    count = bound("ggml_backend_dev_count", ctypes.c_size_t)
    get = bound("ggml_backend_dev_get", _POINTER, ctypes.c_size_t)
    kind = bound("ggml_backend_dev_type", ctypes.c_int, _POINTER)

    found: dict[str, Device] = {}
    for index in range(count()):
        if kind(get(index)) in (_DISCRETE, _INTEGRATED):
            device = describe(get(index))
            found.setdefault(device.bus_id or str(index), device)  # Two backends may see one card.
    discrete = [device for device in found.values() if not device.integrated]
    return tuple(discrete or found.values())


def gpu_names() -> tuple[str, ...]:
    return tuple(device.label for device in gpus())


def backends() -> tuple[str, ...]:
    native.start()
    count = bound("ggml_backend_reg_count", ctypes.c_size_t)
    get = bound("ggml_backend_reg_get", _POINTER, ctypes.c_size_t)
    name = bound("ggml_backend_reg_name", ctypes.c_char_p, _POINTER)
    return tuple(_backend(name(get(index))) for index in range(count()))


def lacking_instructions() -> list[str]:
    """List the extensions of x86 that ggml was compiled for, and that this processor lacks."""
    present = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return [
        name
        for own, name in _EXTENSIONS.items()
        if bound(f"ggml_cpu_has_{own}", ctypes.c_int)() and not present.get(name, True)
    ]


def cpu_buffer_type() -> int:
    return int(bound("ggml_backend_cpu_buffer_type", _POINTER)())


def cpu() -> Device:
    native.start()
    return describe(bound("ggml_backend_dev_by_type", _POINTER, ctypes.c_int)(_CPU))


def describe(handle: int) -> Device:
    properties = _Properties()
    bound("ggml_backend_dev_get_props", None, _POINTER, _POINTER)(handle, ctypes.byref(properties))
    return Device(
        backend=_backend(properties.name),
        name=properties.description.decode(errors="replace"),
        integrated=properties.type == _INTEGRATED,
        total=properties.total,
        free=properties.free,
        bus_id=properties.bus_id.decode() if properties.bus_id else None,
        handle=handle,
    )


def _backend(name: bytes) -> str:
    return name.decode().rstrip("0123456789").replace("MTL", "Metal")
