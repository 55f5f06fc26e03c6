"""How many cores a process really has: its affinity and its cgroup's quota, shared with its neighbours."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# With a thread for each core in every worker, NumPy's matrix products make training three times slower.
SINGLE_THREADED = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")}
SINGLE_THREADED["JE_ARROW_MALLOC_CONF"] = "background_thread:false"  # pyarrow's allocator would start one


class Cores(NamedTuple):
    cpus: Sequence[int]
    quota: float | None = None
    """The tightest cgroup limit, in cores."""
    cgroup: int | None = None
    """The inode of the cgroup that sets the quota. Unlike its path, it is the same in every container."""


def own_cores(root: Path = Path("/")) -> Cores:
    cpus = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    limits = [(quota, folder.stat().st_ino) for folder in _cgroups(root) if (quota := _quota(folder))]
    return Cores(cpus, *min(limits)) if limits else Cores(cpus)


def fair_share(own: Cores, machine: Sequence[Cores]) -> int:
    """The threads of one role, given the cores of every role on its machine, itself included."""
    users = Counter(cpu for cores in machine for cpu in cores.cpus)
    share = math.fsum(1 / users[cpu] for cpu in own.cpus)
    if own.quota is not None:
        share = min(share, own.quota / sum(cores.cgroup == own.cgroup for cores in machine))
    return max(1, int(share + 1e-9))


def keep_libraries_single_threaded() -> None:
    """Must run before numpy, torch and pyarrow are imported, since their threads would not survive a fork."""
    os.environ.update(SINGLE_THREADED)


def _cgroups(root: Path) -> list[Path]:
    """This process's CPU cgroups and all above them. In a container only the top one may exist."""
    folders = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                inner = Path(path.lstrip("/"))
                folders += [root / "sys/fs/cgroup" / controllers / part for part in (inner, *inner.parents)]
    return folders


def _quota(folder: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, then v1
        with suppress(OSError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            return None if quota in ("max", "-1") else int(quota) / int(period)
    return None
