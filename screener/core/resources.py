"""What a measurement may use of the machine. It changes a value only by rounding."""

import os
from dataclasses import dataclass
from pathlib import Path

from screener.core import cgroups


@dataclass(frozen=True)
class Resources:
    device: str = "auto"
    """``auto`` (a GPU only while it is idle), ``cpu``, ``mps``, ``cuda`` or ``cuda:N``."""
    threads: int | None = None
    """None is every core that this process may use."""
    memory_bytes: int | None = None
    """Host memory for the forward pass, whose batches shrink to fit it."""
    probe_timeout: float = 1800.0
    """Seconds after which a forward pass is given up."""
    download_dir: Path | None = None
    """Where Hub weights wait for the probe. None is screener's own folder in the user's cache."""
    download_cap_bytes: int = 50 * 10**9

    @property
    def thread_count(self) -> int:
        # Under Slurm or taskset, a process may use far fewer cores than the machine has.
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        return self.threads or min([allowed or os.cpu_count() or 1, *cgroups.cpu_quotas()])
