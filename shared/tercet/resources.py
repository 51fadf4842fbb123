"""The cores, memory and GPUs that this process may really use, inside a container too."""

import contextlib
import os
import subprocess
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores, within the process's affinity and its container's CPU limit."""
    limits = [os.cpu_count() or 1]
    with contextlib.suppress(ImportError):  # an engine on a bare GPU machine runs without it
        import psutil

        limits.append(psutil.cpu_count(logical=False) or limits[0])
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        try:
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
        except (OSError, ValueError):  # absent, or "max"
            continue
        if quota > 0:
            limits.append(max(1, quota // period))
    return min(limits)


def memory_bytes(cgroup: Path = _CGROUP) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((cgroup / name).read_text()))
    return min(limits)


def gpus() -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.replace(" ", "").split(",") if name and name != "-1"]
    try:
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
