"""What only Windows needs asking. None of this loads llama.cpp."""

import ctypes
import os
import struct
import sys
from collections import defaultdict
from pathlib import Path

_VISUAL_CPP = ("msvcp140.dll", "vcomp140.dll")  # Python brings only vcruntime140.dll.
# A SYSTEM_CPU_SET_INFORMATION's size, group, processor, core and class of efficiency
_CPU_SET = struct.Struct("<I8xHBB2xB")


def forget_missing_toolkits() -> None:
    """llama-cpp-python does not load if these variables have outlived their folders."""
    for name in ("CUDA_PATH", "HIP_PATH"):
        if not all(Path(os.environ.get(name, ""), part).is_dir() for part in ("bin", "lib")):
            os.environ.pop(name, None)


def missing_libraries() -> list[str]:
    """List the absent Visual C++ libraries that the published wheels need and do not bring."""
    missing = []
    for name in _VISUAL_CPP if sys.platform == "win32" else ():
        try:
            ctypes.CDLL(name)
        except OSError:
            missing.append(name)
    return missing


def cpu_sets() -> bytes:
    """Return the system's record of each logical processor, or nothing on another system."""
    records, size = ctypes.create_string_buffer(2**16), ctypes.c_uint32()
    if sys.platform == "win32":
        describe = ctypes.windll.kernel32.GetSystemCpuSetInformation
        describe(records, len(records), ctypes.byref(size), None, 0)
    return records.raw[: size.value]


def performance_cores(records: bytes) -> list[set[int]]:
    """List each fast core's processors, if there are slower cores. ggml pins only in group 0."""
    by_class = defaultdict[int, dict[int, set[int]]](dict)
    while records:
        size, group, processor, core, efficiency_class = _CPU_SET.unpack_from(records)
        if not group:
            by_class[efficiency_class].setdefault(core, set()).add(processor)
        records = records[max(size, _CPU_SET.size) :]
    return list(by_class[max(by_class)].values()) if len(by_class) > 1 else []
