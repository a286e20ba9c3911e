"""How much memory a job may use."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """What the machine has free, or less inside a container with a limit, as in most CI jobs."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, KeyError):  # No control group, or one whose limit is "max".
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    return free
