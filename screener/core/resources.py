"""What a measurement may use of the machine, by its settings and by its cgroups' limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path("/")
# Version 2's two limits and version 1's, each with the usage that the kernel cannot take back.
_MEMORY_LIMITS = {
    "memory.max": ("anon", "shmem"),
    "memory.high": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


@dataclass(frozen=True)
class Resources:
    """They change a value only by rounding, but a GPU or more memory may get further ones read."""

    device: str = "auto"
    """``auto`` (a GPU only while it is idle), ``cpu``, ``mps``, ``cuda`` or ``cuda:N``."""
    threads: int | None = None
    """None is every core that this process may use."""
    memory_bytes: int | None = None
    """Host memory for the forward pass, whose batches shrink to fit it."""
    probe_timeout: float = 1800.0
    """Seconds without progress after which a forward pass is given up."""
    download_dir: Path | None = None
    """Where Hub weights wait for the probe. None is screener's own folder in the user's cache."""
    download_cap_bytes: int = 50 * 10**9

    @property
    def thread_count(self) -> int:
        # Under Slurm or taskset, a process may use far fewer cores than the machine has.
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        return self.threads or min([allowed or os.cpu_count() or 1, *cpu_quotas()])


def memory_rooms(root: Path = _ROOT) -> Iterator[int]:
    """The bytes that each limit of Slurm, systemd or a container leaves."""
    for group in _groups("memory", root):
        for limit, held in _MEMORY_LIMITS.items():
            with suppress(OSError, ValueError):  # There is no such limit, or it says "max".
                usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield int((group / limit).read_text()) - sum(int(usage.get(k, 0)) for k in held)


def cpu_quotas(root: Path = _ROOT) -> Iterator[int]:
    """The cores that each quota amounts to."""
    for group in _groups("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and those above it. In a container only the top one may exist."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                group = Path(name.lstrip("/"))
                yield from (mount / level for level in (group, *group.parents))
