"""CPU and memory limits of this process. In a container or a systemd unit they are lower than the board's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

FILESYSTEM_ROOT = Path("/")


def get_usable_thread_count(limit: int | None, root: Path = FILESYSTEM_ROOT) -> int:
    """Return the minimum of `limit`, OMP_NUM_THREADS, the size of the CPU affinity mask and the cgroup CPU quota."""
    bounds = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(), limit]
    with suppress(KeyError, ValueError):
        bounds.append(int(os.environ["OMP_NUM_THREADS"]))
    for cgroup in _iter_cgroup_directories(root):
        with suppress(OSError, ValueError):  # a missing file or the value "max" means no quota at this level
            quota, period = map(int, (cgroup / "cpu.max").read_text().split())
            bounds.append(math.ceil(quota / period))
    return min((bound for bound in bounds if bound and bound > 0), default=1)


def get_available_bytes(budget_mib: int | None, root: Path = FILESYSTEM_ROOT) -> int:
    """Return the bytes that this process can allocate without swapping or exceeding a cgroup limit or `budget_mib`."""
    import psutil

    bounds = [psutil.virtual_memory().available]
    if budget_mib is not None:
        # File-backed pages, which include most of PyTorch, are reclaimable and do not count against `budget_mib`.
        memory_info = psutil.Process().memory_info()
        bounds.append((budget_mib << 20) - memory_info.rss + getattr(memory_info, "shared", 0))
    for cgroup in _iter_cgroup_directories(root):
        with suppress(OSError, ValueError, KeyError):
            limit_bytes = int((cgroup / "memory.max").read_text())
            usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
            reclaimable_bytes = int(usage["active_file"]) + int(usage["inactive_file"])
            bounds.append(limit_bytes - int((cgroup / "memory.current").read_text()) + reclaimable_bytes)
    return max(0, min(bounds))


def _iter_cgroup_directories(root: Path) -> Iterator[Path]:
    """Yield this process's cgroup v2 directory and its ancestors, since the limits of all of them apply."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                leaf = Path(line.removeprefix("0::/"))
                yield from (root / "sys/fs/cgroup" / cgroup for cgroup in (leaf, *leaf.parents))
