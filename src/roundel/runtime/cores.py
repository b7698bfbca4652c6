"""How many cores a job can really use."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path


def usable_cores(cpus: Collection[int], proc: Path = Path("/proc/self")) -> int:
    """The number of `cpus`, capped by every CPU quota that applies to this process.

    A fraction of a core is rounded down, because a thread that spins on it gets throttled.
    """
    quotas = [quota for group in _control_groups(proc) if (quota := _quota(group)) is not None]
    return max(1, int(min([len(cpus), *quotas])))


def threads_per_rank(size: int) -> int:
    """An equal share of this process's cores. Hyperthreads count once, as they do in BLAS."""
    cpus = os.sched_getaffinity(0)
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    physical = {_read(Path(topology.format(cpu))) or str(cpu) for cpu in cpus}
    return max(1, min(len(physical), usable_cores(cpus)) // size)


def _control_groups(proc: Path) -> Iterator[Path]:
    """The folders of this process's CPU cgroups, v1 and v2, and of their visible ancestors."""
    paths = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = path
        elif "cpu" in controllers.split(","):
            paths["cgroup"] = path
    for line in _read(proc / "mountinfo").splitlines():
        mount, _, source = line.partition(" - cgroup")
        if not source:
            continue
        kind = "cgroup2" if source.startswith("2") else "cgroup"
        if kind not in paths or (kind == "cgroup" and "cpu" not in source.split()[-1].split(",")):
            continue
        root, top = mount.split()[3:5]
        group = Path(paths[kind])
        # A container often sees only its own group, mounted at the top.
        below = group.relative_to(root) if group.is_relative_to(root) else Path()
        yield from (top / folder for folder in (below, *below.parents))


def _quota(group: Path) -> float | None:
    words = _read(group / "cpu.max").split() or [
        _read(group / "cpu.cfs_quota_us"),
        _read(group / "cpu.cfs_period_us"),
    ]
    # No limit is spelled "max" in v2 and "-1" in v1.
    return int(words[0]) / int(words[1]) if words[0].isdecimal() else None


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
