"""How much RAM this job may use."""

from contextlib import suppress
from pathlib import Path

import psutil

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def most_ram() -> int:
    """The machine's, or less by the control groups of a container or a Slurm job."""
    own = Path()
    with suppress(OSError):
        own = Path(_MEMBERSHIP.read_text().partition("0::/")[2].partition("\n")[0])
    limit = int(psutil.virtual_memory().total)
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):
            limit = min(limit, int((_GROUPS / group / "memory.max").read_text()))
    return limit
