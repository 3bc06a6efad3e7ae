"""Measures the memory and the CPUs that this process may use, within a container's limits."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tabby_core.api import Check

_ROOT = Path("/")
_GIB = 2**30
# For cgroup versions 2 and 1: the file of the limit, that of the usage, and the prefix of the keys in memory.stat.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def free_memory() -> int | None:
    """Return the bytes of RAM that this process can still take, or None if psutil is not installed."""
    try:
        import psutil  # it comes only with a backend's extra
    except ImportError:
        return None
    free = int(psutil.virtual_memory().available)
    for folder in _cgroup_folders("memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # The files are of the other cgroup version, or the limit is "max".
                unused = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                free = min(free, max(0, unused + cached))  # The kernel drops cached files when memory is needed.
    return free


def check_free_memory(least_gib: float, purpose: str) -> Check:
    """Return an optional check, for `Backend.checks`, that at least this much RAM is free for `purpose`."""
    free = free_memory()
    if free is None:
        detail = "psutil is needed to measure it"
        return Check("free memory", passed=False, detail=detail, fix="pip install psutil", optional=True)
    passed = free >= least_gib * _GIB
    detail = f"{free / _GIB:.1f} GiB of RAM" + ("" if passed else f", and {purpose} needs about {least_gib:g} GiB")
    return Check("free memory", passed, detail, "close other programs, or raise the container's limit", optional=True)


def cpu_quota() -> int | None:
    """Return how many whole CPUs (at least 1) a container's quota allows this process, or None if it has no quota."""
    quotas = []
    for folder in _cgroup_folders("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # The files are of the other cgroup version, or the quota is "max".
                text = " ".join((folder / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(max(1, quota // period))
    return min(quotas, default=None)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors, whose limits all apply. Some may not exist."""
    try:
        lines = (_ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        # Version 2 names no controllers and has one tree. Version 1 has a tree for each controller.
        if not controllers or controller in controllers.split(","):
            tree = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (tree / folder for folder in (group, *group.parents))
