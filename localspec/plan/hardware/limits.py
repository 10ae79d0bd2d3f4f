"""The RAM and the cores that this process may use, a container's limits included."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")
# (limit, usage, the statistics that count page cache), for each version of cgroups
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def ram(root: Path = _ROOT) -> tuple[int, int]:
    """Return the total and what is available, which includes the page cache."""
    system = psutil.virtual_memory()
    total, available = system.total, system.available
    for group in _control_groups(root, "memory"):
        for limit_file, usage_file, cache_keys in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version, or "max"
                limit = int((group / limit_file).read_text())
                total, available = min(total, limit), min(available, limit)
                lines = (group / "memory.stat").read_text().splitlines()
                cache = sum(int(size) for key, size in map(str.split, lines) if key in cache_keys)
                used = int((group / usage_file).read_text()) - cache
                available = max(0, min(available, limit - used))
    return total, available


def default_threads(root: Path = _ROOT) -> int:
    """Count the physical cores that this process may use. A step waits for its slowest thread."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _control_groups(root, "cpu"):
        for files in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with suppress(OSError, ValueError):
                text = " ".join((group / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    limits.append(quota // period)
    if sys.platform == "darwin":
        with suppress(OSError, ValueError, subprocess.CalledProcessError):
            performance_cores = ["sysctl", "-n", "hw.perflevel0.physicalcpu"]
            limits.append(
                int(subprocess.check_output(performance_cores, stderr=subprocess.DEVNULL))
            )
    return max(1, min(limits))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield our group and those above it, since each may set a limit."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top = root / "sys/fs/cgroup" / (controllers and controller)
                group = PurePosixPath(name.lstrip("/"))
                yield from (top / each for each in (group, *group.parents))
