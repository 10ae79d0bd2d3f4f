"""The RAM and the cores that this process may use, a container's limits included."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from localspec.runtime.library import windows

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


def ram() -> tuple[int, int]:
    """Return the total and what is available, which includes the page cache."""
    system = psutil.virtual_memory()
    total, available = system.total, system.available
    for group in _control_groups("memory"):
        for limit_file, usage_file, cache_keys in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version, or "max"
                limit = int((group / limit_file).read_text())
                total, available = min(total, limit), min(available, limit)
                lines = (group / "memory.stat").read_text().splitlines()
                cache = sum(int(size) for key, size in map(str.split, lines) if key in cache_keys)
                used = int((group / usage_file).read_text()) - cache
                available = max(0, min(available, limit - used))
    return total, available


def default_threads() -> int:
    """Count the physical cores that this process may use. A step waits for its slowest thread."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, usable_processors()]
    if cores := performance_cores():
        limits.append(len(cores))
    if sys.platform == "darwin":
        with suppress(OSError, ValueError, subprocess.CalledProcessError):
            command = ["sysctl", "-n", "hw.perflevel0.physicalcpu"]
            limits.append(int(subprocess.check_output(command, stderr=subprocess.DEVNULL)))
    return max(1, min(limits))


def usable_processors() -> int:
    """Count the logical processors that this process may keep busy."""
    limits = [psutil.cpu_count(logical=True) or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _control_groups("cpu"):
        for files in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with suppress(OSError, ValueError):
                text = " ".join((group / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    limits.append(quota // period)
    return max(1, min(limits))


def performance_cores() -> list[set[int]]:
    """List the usable processors of each fast core, where there are efficiency cores too."""
    if records := windows.cpu_sets():
        return windows.performance_cores(records)
    with suppress(OSError, ValueError):
        cpus = _cpu_list(_ROOT / "sys/devices/cpu_core/cpus")
        if hasattr(os, "sched_getaffinity"):
            cpus &= os.sched_getaffinity(0)
        folders = (_ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology" for cpu in sorted(cpus))
        cores = [_cpu_list(folder / "core_cpus_list") & cpus for folder in folders]
        return [core for at, core in enumerate(cores) if core not in cores[:at]]
    return []


def _cpu_list(path: Path) -> set[int]:
    """Read a list such as "0-3,8"."""
    spans = (part.split("-") for part in path.read_text().split(","))
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield our group and those above it, since each may set a limit."""
    with suppress(OSError, ValueError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top = _ROOT / "sys/fs/cgroup" / (controllers and controller)
                group = PurePosixPath(name.lstrip("/"))
                yield from (top / each for each in (group, *group.parents))
