"""How many threads suit this machine."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def default_threads() -> int:
    """The physical cores that this process may use. Every step waits for its slowest thread."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # no container, or "max"
        quota, period = map(int, _CGROUP_LIMIT.read_text().split())
        limits.append(quota // period)
    if sys.platform == "darwin":
        with suppress(OSError, ValueError, subprocess.CalledProcessError):
            performance_cores = ["sysctl", "-n", "hw.perflevel0.physicalcpu"]
            limits.append(
                int(subprocess.check_output(performance_cores, stderr=subprocess.DEVNULL))
            )
    return max(1, min(limits))
