"""The cores, memory and GPUs that this process may really use, inside a container or a systemd or Slurm job too."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

_CGROUP, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MFD_CLOEXEC = 1


def cores(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> int:
    """Physical cores, within the process's affinity and its cgroups' CPU limits."""
    limits = [os.cpu_count() or 1]
    with contextlib.suppress(ImportError):  # an engine on a bare GPU machine runs without it
        import psutil

        limits.append(psutil.cpu_count(logical=False) or limits[0])
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for folder in _cgroups("cpu", cgroup, membership):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, then v1
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    limits.append(max(1, quota // period))
    return min(limits)


def memory_bytes(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory", cgroup, membership):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):  # beyond `high`, a process all but stops
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def cache_folder() -> Path:
    """Where files are kept that can be made again. It is not absolute if the user has no home."""
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "tercet")


def memory_file(name: str) -> int:
    """A descriptor of memory that no limit on /dev/shm bounds. conda's Python has no `os.memfd_create`."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def _cgroups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """The process's own cgroup and its ancestors, under v2 and v1. A limit on any of them binds it."""
    mounts = {"": root, controller: root / controller}  # v2's line names no controller
    yield from mounts.values()
    try:
        lines = os.fsdecode(membership.read_bytes()).splitlines()
    except OSError:  # not Linux
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        for mount in (mounts[name] for name in controllers.split(",") if name in mounts):
            # A container may have its own cgroup mounted as the root, while the path is still the host's.
            own = Path(path).parts[1:]
            while own and not os.path.isdir(mount.joinpath(*own)):
                own = own[1:]
            yield from (mount.joinpath(*own[:depth]) for depth in range(1, len(own) + 1))


def gpus() -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.replace(" ", "").split(",") if name and name != "-1"]
    try:
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
