"""tests/kernels/driver.cpp, built for one instruction set, as an object that computes arrays."""

import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from scripts import build_kernels, compilers
from testkit.models.weight_types import WEIGHT_TYPES, WeightType

SOURCE = Path(__file__).parents[1] / "tests" / "kernels" / "driver.cpp"
UNPACKED, PACKED, PACKED_AND_UNPACKED = range(3)
_MUL_MAT, _MUL_MAT_ID, _FLASH_ATTN_EXT, _GATED_DELTA_NET, _MUL, _GET_ROWS = range(6)
_SANITIZER = ["-fsanitize=address", "-O1"]
_CROSS_COMPILER, _EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
_TYPES = {"float32": WEIGHT_TYPES["F32"], "float16": WEIGHT_TYPES["F16"]}
_TYPES["int32"] = WeightType("I32", 26, 1, 4)
_X86_FLAGS = {"avx512": "avx512_vnni", "avxvnni": "avx_vnni", "avx2": "avx2"}
_INTRINSICS = SOURCE.with_name("emulated") / "immintrin.h"
_SIMDE = Path("/usr/include/simde")


def build(name, folder):
    """Return the command. It runs under AddressSanitizer, or under an emulator if it must."""
    program, is_linux = folder / name, sys.platform == "linux"
    is_x86 = platform.machine().lower() == "x86_64"
    compiler, extra, emulator = compilers.find_compiler(), _SANITIZER, []
    instructions = build_kernels.INSTRUCTION_SETS[name]
    if name == "neon" and is_x86 and is_linux:
        missing = [each for each in (_CROSS_COMPILER, _EMULATOR) if not shutil.which(each)]
        assert not missing, "Install g++-aarch64-linux-gnu and qemu-user."
        compiler, extra, emulator = [_CROSS_COMPILER], ["-static"], [_EMULATOR, "-cpu", "max"]
    elif name in _X86_FLAGS and is_x86 and is_linux:
        if _X86_FLAGS[name] not in Path("/proc/cpuinfo").read_text().split():
            assert _SIMDE.exists(), "Install libsimde-dev."
            instructions = ["-I", _INTRINSICS.parent, "-include", _INTRINSICS, "-Wno-psabi"]
    elif name in _X86_FLAGS or (name == "neon" and is_x86):
        pytest.skip(f"{name} is tested on x86-64 Linux")
    if not program.exists():
        flags = [*build_kernels.common_flags(name), "-DKERNELS_UNDER_TEST", *instructions, *extra]
        kernels = [*build_kernels.SOURCE.glob("*/*.cpp"), build_kernels.SOURCE / "operations.cpp"]
        files = dict.fromkeys([*kernels, SOURCE], flags)
        build_kernels.compile_and_link(compiler, files, [*extra, "-pthread"], program)
    return [*emulator, program]


def _record(tensor):
    """A tensor is None, an array in any order of axes, or (a type, its bytes by rows)."""
    if tensor is None:
        return struct.pack("10q", *[0] * 10)
    kind, array = tensor if isinstance(tensor, tuple) else (_TYPES[tensor.dtype.name], tensor)
    array = array[(None,) * (4 - array.ndim)]
    _, number, block_values, block_bytes = kind
    values = array.shape[-1] * array.itemsize // block_bytes * block_values
    data = array.ravel(order="K").tobytes()
    sizes, strides = [values, *array.shape[-2::-1]], [block_bytes, *array.strides[-2::-1]]
    for axis in range(1, 4):  # NumPy gives any stride to an axis of one element.
        if sizes[axis] == 1:
            strides[axis] = array.shape[-1] * array.itemsize if axis == 1 else len(data)
    return struct.pack("10q", number, len(data), *sizes, *strides) + data


class Driver:
    def __init__(self, command):
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0

    def multiply(self, weights, inputs, *, experts=None, threads=1, packing=PACKED):
        """`experts` is [token][choice], and `inputs` then [token][1 or choice][value]."""
        rows = inputs.shape[:-1] if experts is None else experts.shape
        operation, shape = (
            _MUL_MAT if experts is None else _MUL_MAT_ID,
            (*rows, weights[1].shape[-2]),
        )
        return self._run(operation, shape, [weights, inputs, experts], threads, packing=packing)

    def attend(self, q, k, v, mask, *, size, sinks=None, cells=None, threads=1, options=(1,)):
        """`q` is [slice][head][row][value], and `options` are the scale, ALiBi and the soft cap."""
        shape = (q.shape[0], q.shape[2], q.shape[1], size)
        sources, options = [q, k, v, mask, sinks, cells], np.float32(options).tobytes()
        return self._run(_FLASH_ATTN_EXT, shape, sources, threads, options)

    def delta_net(self, inputs, state, *, snapshots=1, threads=1):
        """Return the outputs, and the states after the last tokens, with the latest first."""
        v, options = inputs[2], np.int32(snapshots).tobytes()
        shape = (v.size + snapshots * state.size,)
        result = self._run(_GATED_DELTA_NET, shape, [*inputs, state], threads, options)
        return result[: v.size].reshape(v.shape), result[v.size :].reshape(-1, *state.shape)

    def scale_rows(self, rows, factors, *, threads):
        return self._run(_MUL, rows.shape, [rows, factors], threads)

    def get_rows(self, rows, ids, *, threads):
        return self._run(_GET_ROWS, rows[ids].shape, [rows, ids], threads)

    def _run(self, operation, shape, sources, threads, options=b"", packing=UNPACKED):
        result = np.full(shape, np.nan, np.float32)
        job = struct.pack("3q16s", operation, threads, packing, options)
        tensors = [result, *sources, *[None] * (6 - len(sources))]
        self._process.stdin.write(job + b"".join(map(_record, tensors)))
        self._process.stdin.flush()
        data = self._process.stdout.read(result.nbytes)
        assert len(data) == result.nbytes, "The driver died. Its report is on standard error."
        return np.frombuffer(data, np.float32).reshape(shape)


def assert_same_bits(first, second):
    np.testing.assert_array_equal(first.view(np.uint32), second.view(np.uint32))
