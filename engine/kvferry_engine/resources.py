"""The cores and memory that this process may use, within its container's limits."""

import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> list[int]:
    """The hardware threads of one physical core are listed together."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0), key=_place_of)
    return list(range(os.cpu_count() or 1))


def usable_threads(cgroup: Path = _CGROUP) -> int:
    """Threads beyond a CPU quota get the whole process throttled, which stalls every stream."""
    limit = _numbers(cgroup / "cpu.max") or [
        *_numbers(cgroup / "cpu" / "cpu.cfs_quota_us"),
        *_numbers(cgroup / "cpu" / "cpu.cfs_period_us"),
    ]
    cores = len(usable_cores())
    return max(1, min(cores, limit[0] // limit[1])) if len(limit) == 2 else cores


def usable_memory_bytes(cgroup: Path = _CGROUP) -> int:
    limit = _numbers(cgroup / "memory.max") or _numbers(cgroup / "memory" / "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limit])


def _place_of(core: int) -> list[int]:
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    return [*_numbers(topology / "physical_package_id"), *_numbers(topology / "core_id"), core]


def _numbers(path: Path) -> list[int]:
    """The numbers in a kernel file, less the "max" or -1 that stands for no limit."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdecimal()]
    except OSError:
        return []
