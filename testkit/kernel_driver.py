"""tests/kernels/driver.cpp, built for one instruction set, as an object that computes arrays."""

import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from scripts import build_kernels

SOURCE = Path(__file__).parents[1] / "tests" / "kernels" / "driver.cpp"
UNPACKED, PACKED, PACKED_AND_UNPACKED = range(3)
_SANITIZER = ["-fsanitize=address", "-O1"]
_CROSS_COMPILER, _EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
_TYPES = {"float32": Type.F32, "float16": Type.F16, "int32": Type.I32}


def build(name, folder):
    """Return the command. It runs under AddressSanitizer, or under an emulator if it must."""
    machine, program = platform.machine().lower(), folder / name
    compiler, extra, emulator = build_kernels.find_compiler(), _SANITIZER, []
    if name == "neon" and machine == "x86_64" and sys.platform == "linux":
        missing = [each for each in (_CROSS_COMPILER, _EMULATOR) if not shutil.which(each)]
        assert not missing, "Install g++-aarch64-linux-gnu and qemu-user."
        compiler, extra, emulator = [_CROSS_COMPILER], ["-static"], [_EMULATOR, "-cpu", "max"]
    elif not _can_run(name):
        pytest.skip(f"this processor lacks {name}")
    if not program.exists():
        flags = [*build_kernels.common_flags(name), *build_kernels.INSTRUCTION_SETS[name], *extra]
        kernels = sorted(build_kernels.SOURCE.glob("*/*.cpp"))
        files = dict.fromkeys([*kernels, SOURCE], flags)
        build_kernels.compile_and_link(compiler, files, [*extra, "-pthread"], program)
    return [*emulator, program]


def _can_run(name):
    features = np._core._multiarray_umath.__cpu_features__
    needed = {"avx512": "AVX512VNNI", "avx2": "AVX2", "neon": "ASIMDDP"}
    return name == "reference" or features[needed[name]]


def _record(tensor):
    """A tensor is None, an array in any order of axes, or (a type, its bytes by rows)."""
    if tensor is None:
        return struct.pack("10q", *[0] * 10)
    kind, array = tensor if isinstance(tensor, tuple) else (_TYPES[tensor.dtype.name], tensor)
    array = array[(None,) * (4 - array.ndim)]
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    values = array.shape[-1] * array.itemsize // block_bytes * block_values
    data = array.ravel(order="K").tobytes()
    sizes, strides = [values, *array.shape[-2::-1]], [block_bytes, *array.strides[-2::-1]]
    for axis in range(1, 4):  # NumPy gives any stride to an axis of one element.
        if sizes[axis] == 1:
            strides[axis] = array.shape[-1] * array.itemsize if axis == 1 else len(data)
    return struct.pack("10q", kind, len(data), *sizes, *strides) + data


class Driver:
    def __init__(self, command):
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0

    def multiply(self, weights, inputs, *, experts=None, threads=1, packing=PACKED):
        """`experts` is [token][choice], and `inputs` then [token][1 or choice][value]."""
        rows = inputs.shape[:-1] if experts is None else experts.shape
        shape, operation = (*rows, weights[1].shape[-2]), int(experts is not None)
        return self._run(operation, threads, packing, (), shape, [weights, inputs, experts])

    def attend(self, q, k, v, mask, *, size, sinks=None, cells=None, threads=1, options=(1,)):
        """`q` is [slice][head][row][value], and `options` are the scale, ALiBi and the soft cap."""
        shape = (q.shape[0], q.shape[2], q.shape[1], size)
        return self._run(2, threads, UNPACKED, options, shape, [q, k, v, mask, sinks, cells])

    def _run(self, operation, threads, packing, options, shape, sources):
        result = np.full(shape, np.nan, np.float32)
        job = struct.pack("3q4f", operation, threads, packing, *[*options, 0, 0, 0, 0][:4])
        tensors = [result, *sources, *[None] * (6 - len(sources))]
        self._process.stdin.write(job + b"".join(map(_record, tensors)))
        self._process.stdin.flush()
        data = self._process.stdout.read(result.nbytes)
        assert len(data) == result.nbytes, "The driver died. Its report is on standard error."
        return np.frombuffer(data, np.float32).reshape(shape)


def assert_same_bits(first, second):
    np.testing.assert_array_equal(first.view(np.uint32), second.view(np.uint32))
