"""ggml's tensors, and the few operations with which a graph of llama.cpp's is extended."""

import ctypes
import functools
from ctypes import c_char, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from localspec.runtime.library.symbols import address_of

COMPUTE = 16  # A back end skips the nodes that lack this flag.


class GgmlTensor(ctypes.Structure):
    @property
    def operation(self) -> str:
        name: bytes = ggml("op_name")(self.op)
        return name.decode()

    def source(self, index: int) -> "GgmlTensor":
        tensor: GgmlTensor = self.src[index].contents
        return tensor


TensorPointer = ctypes.POINTER(GgmlTensor)
GgmlTensor._fields_ = (
    ("type", c_int),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("src", TensorPointer * 10),
    ("view_src", TensorPointer),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", c_char * 64),
    ("extra", c_void_p),
    ("padding", c_char * 8),
)


class ArenaParameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", ctypes.c_bool))


_T, _P = TensorPointer, c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the arguments
    "op_name": (ctypes.c_char_p, c_int),
    "tensor_overhead": (c_size_t,),
    "init": (_P, ArenaParameters),
    "free": (None, _P),
    "new_tensor_2d": (_T, _P, c_int, c_int64, c_int64),
    "dup_tensor": (_T, _P, _T),
    "view_1d": (_T, _P, _T, c_int64, c_size_t),
    "view_2d": (_T, _P, _T, c_int64, c_int64, c_size_t, c_size_t),
    "pad": (_T, _P, _T, c_int, c_int, c_int, c_int),
    "mul_mat": (_T, _P, _T, _T),
    "concat": (_T, _P, _T, _T, c_int),
    "backend_buffer_get_type": (_P, _P),
    "backend_buft_name": (ctypes.c_char_p, _P),
    "backend_buft_is_host": (ctypes.c_bool, _P),
    "backend_buft_get_device": (_P, _P),
    "backend_dev_buffer_type": (_P, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_set_usage": (None, _P, c_int),
    "backend_buffer_free": (None, _P),
    "backend_tensor_set": (None, _T, _P, c_size_t, c_size_t),
}


@functools.cache
def ggml(name: str) -> Any:
    """Calls that build a graph keep the GIL, which a busy thread would be slow to give back.

    Calls to a back end must release it: they may wait for the thread that carries RPC's traffic.
    """
    address = address_of(f"ggml_{name}")
    assert address, f"llama.cpp lacks ggml_{name}"
    prototype = ctypes.CFUNCTYPE if name.startswith("backend_") else ctypes.PYFUNCTYPE
    return prototype(*_SIGNATURES[name])(address)
