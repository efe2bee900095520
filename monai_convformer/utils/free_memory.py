"""How much more main memory this process may take."""

from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """What the machine has free or, if less, what a container's or a scheduler's limit (cgroup v2) leaves."""
    free = psutil.virtual_memory().available
    own = Path(MEMBERSHIP.read_text().rpartition("0::/")[2].strip() if MEMBERSHIP.is_file() else "")
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):  # no such group, or no limit on it
            free = min(free, int((GROUPS / group / "memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free
