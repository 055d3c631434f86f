"""How much memory this process may still take."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = [
    ("/sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
]
"""For each version: the folder, the file with the limit, and the kinds of memory that cannot be reclaimed."""


def free_memory() -> int:
    """In bytes. psutil knows only the host's, and a container is killed at its own limit."""
    free = psutil.virtual_memory().available
    for folder, limit, kinds in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):
            used = dict(map(str.split, Path(folder, "memory.stat").read_text().splitlines()))
            free = min(free, int(Path(folder, limit).read_text()) - sum(int(used[kind]) for kind in kinds))
    return free
