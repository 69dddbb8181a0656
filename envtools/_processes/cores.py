"""How many processes can run at once."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    """Count the cores that this process may use, given its affinity and any container's quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    quotas = cpu_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return max(1, int(min([cores, *quotas])))


def cpu_quotas(memberships: Path, mount: Path) -> list[float]:
    """Return the quota, in cores, of each control group that limits this process.

    Args:
        memberships: The file that names the process's groups, in lines of `id:controllers:path`.
        mount: The folder that holds the groups.
    """
    quotas = []
    for line in _read(memberships).splitlines():
        _, controllers, path = line.split(":", 2)
        # The groups above count too, and a container may see its own as the topmost.
        group = PurePosixPath(path.lstrip("/"))
        for name in (group, *group.parents):
            if not controllers:  # version 2
                words = _read(mount / name / "cpu.max").split()
            elif "cpu" in controllers.split(","):
                folder = mount / "cpu" / name
                words = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            else:
                break
            if len(words) == 2 and all(map(str.isdigit, words)):  # no limit is "max" or -1
                quotas.append(int(words[0]) / int(words[1]))
    return quotas


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:  # most of these files exist only on some systems
        return ""
