"""Refusing a request that cannot fit in memory, before it is allocated."""

import os
from collections.abc import Mapping
from pathlib import Path

from ctrl_rl.errors import InputError

CGROUPS = Path("/sys/fs/cgroup")
PROCESS_CGROUP = Path("/proc/self/cgroup")


def get_host_bytes() -> int:
    """Return the machine's memory, or the lower limit that a container or Slurm has set with cgroup v2."""
    group = PROCESS_CGROUP.read_text().partition("0::/")[2].strip() if PROCESS_CGROUP.exists() else ""
    limit_files = (CGROUPS / level / "memory.max" for level in (Path(group), *Path(group).parents))
    limits = [file.read_text().strip() for file in limit_files if file.exists()]
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical_bytes, *(int(limit) for limit in limits if limit != "max")])


def check_memory_fits(required_bytes: Mapping[str, float], available_bytes: int | None = None) -> None:
    """Raise InputError if a request needs more memory than there is.

    Args:
        required_bytes: The size of each allocation, by a description that names the settings behind it.
        available_bytes: The capacity. By default, that of the host.
    """
    total_bytes = sum(required_bytes.values())
    available_bytes = available_bytes or get_host_bytes()
    if total_bytes > available_bytes:
        raise InputError(
            f"This needs about {total_bytes / 1e9:,.1f} GB of memory, and there are "
            f"{available_bytes / 1e9:,.1f} GB. "
            f"The largest part is {max(required_bytes, key=required_bytes.__getitem__)}."
        )
