"""Joins the ranks of one worker in torch.distributed's default group. On one node, nothing listens beyond loopback."""

import logging
import os
from datetime import timedelta

import torch
from torch import distributed

from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig, Network
from tercet_worker.distributed.group import SINGLE_RANK, ParallelGroup
from tercet_worker.distributed.ring import Ring
from tercet_worker.distributed.shared_memory import SharedMemory
from tercet_worker.distributed.stage import Stage

_log = logging.getLogger(__name__)
_TIMEOUT = timedelta(days=1)
"""Long enough to wait for a rank that loads slowly. Dead and frozen ranks are for the gRPC process to notice."""


def init(config: EngineConfig, rank: int, rendezvous_fd: int | None, network: Network | None = None) -> ParallelGroup:
    """`rendezvous_fd` is a file that all ranks share; or, over a `network`, rank 0's listening socket."""
    size, num_stages = config.tensor_parallel_size, config.pipeline_parallel_size
    if (world_size := size * num_stages) == 1:
        return SINGLE_RANK
    device = _choose_device(config, rank)
    store = _network_store(network, world_size, rendezvous_fd) if network else _file_store(world_size, rendezvous_fd)
    backend = "nccl" if device else "gloo"
    if rank == 0:
        store.set("backend", backend)
    elif store.get("backend").decode() != backend:
        raise StartupError("Some nodes have GPUs and others find none; check their drivers, or set --kernels cpu.")
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=_TIMEOUT, device_id=device
    )
    if num_stages == 1:
        return ParallelGroup(rank, size, memory=None if device else _share_memory(None))
    stages = [[*range(first, first + size)] for first in range(0, world_size, size)]
    handle = distributed.new_subgroups_by_enumeration(stages, _TIMEOUT)[0] if size > 1 else None
    sizes = tuple(map(int, config.pipeline_layers.split(","))) if config.pipeline_layers else ()
    stage, ring = Stage(rank // size, num_stages, sizes), Ring(num_stages, device or torch.device("cpu"), _TIMEOUT)
    memory, per_node = _share_memory(handle) if size > 1 and not device else None, num_stages // config.nnodes
    return ParallelGroup(
        rank % size, size, stage=stage, stages_per_node=per_node, handle=handle, ring=ring, memory=memory
    )


def _share_memory(handle: "distributed.ProcessGroup | None") -> SharedMemory | None:
    if not (memory := SharedMemory.open(handle)):
        _log.warning("The ranks cannot share memory, so their sums pass over gloo, which is much slower")
    return memory


def _choose_device(config: EngineConfig, rank: int) -> torch.device | None:
    if config.kernels == "cpu" or not torch.cuda.is_available():
        return None
    if (found := torch.cuda.device_count()) < (needed := len(config.local_ranks)):
        raise StartupError(
            f"This machine's ranks need {needed} GPUs and find {found}; "
            "lower --tensor-parallel-size or --pipeline-parallel-size, or raise --nnodes."
        )
    torch.cuda.set_device(device := torch.device("cuda", config.local_ranks.index(rank)))
    return device


def _file_store(world_size: int, descriptor: int | None) -> "distributed.Store":  # type: ignore[name-defined]
    # The file has no name, so that no way of dying leaves it behind. Only Linux can open such a file again.
    if not os.path.exists(path := f"/proc/self/fd/{descriptor}"):
        raise StartupError("--tensor-parallel-size and --pipeline-parallel-size need Linux; leave them out.")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store = distributed.FileStore(path, world_size)  # type: ignore[attr-defined]
    store.set_timeout(_TIMEOUT)
    return store


def _network_store(network: Network, world_size: int, listener: int | None) -> "distributed.Store":  # type: ignore[name-defined]
    # Left alone, gloo would go by the machine's name, which often resolves to loopback.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", network.interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={network.interface}")
    return distributed.TCPStore(  # type: ignore[attr-defined]
        network.host, network.port, world_size, listener is not None, _TIMEOUT, master_listen_fd=listener
    )
