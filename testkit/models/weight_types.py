"""Every type of weights, written and read by ggml itself, which knows more than `gguf` does."""

import ctypes
import functools
from typing import NamedTuple

import numpy as np

from localspec.runtime.library import native
from localspec.runtime.library.symbols import bound

_NOT_OF_WEIGHTS = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64"}
_TYPE_COUNT = 44
_SAMPLE_BLOCKS = 256
_Reader = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block_values", ctypes.c_int64),
        ("interleaved_values", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", _Reader),
    )


def _traits(number):
    return bound("ggml_get_type_traits", ctypes.POINTER(_Traits), ctypes.c_int)(number)[0]


class WeightType(NamedTuple):
    name: str
    number: int
    block_values: int
    block_bytes: int

    def quantize(self, values):
        """Return the bytes of each row. Types that need an importance matrix get a flat one."""
        native.start()
        values, width = np.ascontiguousarray(values, np.float32), values.shape[-1]
        data = np.empty((*values.shape[:-1], self.bytes_for(width)), np.uint8)
        importance, pointer, count = np.ones(width, np.float32), ctypes.c_void_p, ctypes.c_int64
        types = ctypes.c_size_t, ctypes.c_int, pointer, pointer, count, count, count, pointer
        rows = 0, values.size // width, width
        bound("ggml_quantize_chunk", *types)(
            self.number, values.ctypes.data, data.ctypes.data, *rows, importance.ctypes.data
        )
        return data

    def dequantize(self, data):
        if self.name == "F32":
            return data.view(np.float32)
        data, width = np.ascontiguousarray(data), data.shape[-1] // self.block_bytes
        values = np.empty((*data.shape[:-1], width * self.block_values), np.float32)
        _traits(self.number).to_float(data.ctypes.data, values.ctypes.data, values.size)
        return values

    def bytes_for(self, values):
        return values // self.block_values * self.block_bytes

    def sample(self, spread):
        """Return the bytes of 256 rows of 256 normal weights, which differ only by their spread."""
        return _sample(self, spread)

    def draw(self, random, values, spread):
        """Return the bytes of so many normal weights. Quantizing is slow, so blocks recur."""
        sample = self.sample(spread)
        return sample[random.integers(len(sample), size=values // 256)]


@functools.cache
def _sample(kind, spread):
    return kind.quantize(np.random.default_rng(0).normal(0, spread, (_SAMPLE_BLOCKS, 256)))


WEIGHT_TYPES = {
    name: WeightType(name, number, traits.block_values, traits.block_bytes)
    for number, traits in enumerate(map(_traits, range(_TYPE_COUNT)))
    if traits.block_values and (name := traits.name.decode().upper()) not in _NOT_OF_WEIGHTS
}
