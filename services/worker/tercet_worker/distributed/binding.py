"""Keeps a rank's threads and memory where its `Placement` says.

Threads are bound to a set of cores, and not each to a core of its own. The gateway, the gRPC process and other workers
use the same cores, and a thread that could not move would wait for its own while another was idle.
"""

import contextlib
import ctypes
import logging
import os
import platform
from collections.abc import Sequence

from tercet_worker.config import EngineConfig

_log = logging.getLogger(__name__)
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # libc has no function for it
_MPOL_INTERLEAVE = 3


def bind(config: EngineConfig, rank: int) -> None:
    """Threads that the caller starts later inherit all of it. A refusal costs only speed, so it stops nothing."""
    if not config.placements:
        return
    cpus, _, memory_nodes = config.placements[config.local_ranks.index(rank)]
    try:
        os.sched_setaffinity(0, cpus)
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)
    except OSError as error:
        _log.warning("Cannot bind this rank's threads to their CPUs (%s)", error.strerror)
    if memory_nodes and (problem := _interleave(memory_nodes)):
        _log.warning("Cannot place this rank's memory on its NUMA nodes (%s); a container needs SYS_NICE", problem)


def _interleave(nodes: Sequence[int]) -> str | None:
    """Returns what went wrong. Pages go elsewhere once these nodes are full, where strict binding would kill."""
    if not (number := _SET_MEMPOLICY.get(platform.machine())):
        return f"the call is not known on {platform.machine()}"
    mask = (ctypes.c_uint64 * (max(nodes) // 64 + 1))()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    syscall, word = ctypes.CDLL(None, use_errno=True).syscall, ctypes.c_long
    failed = syscall(word(number), word(_MPOL_INTERLEAVE), mask, word(64 * len(mask) + 1))  # Linux drops the last bit
    return os.strerror(ctypes.get_errno()) if failed else None
