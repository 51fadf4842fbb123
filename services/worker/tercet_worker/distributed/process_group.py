"""Joins the ranks of one worker in torch.distributed's default group. Nothing of it can be reached from outside."""

import os
from datetime import timedelta

import torch
from torch import distributed

from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import SINGLE_RANK, ParallelGroup

_TIMEOUT = timedelta(hours=1)
"""Long enough to wait for a rank that loads slowly. Dead and frozen ranks are for the gRPC process to notice."""


def init(config: EngineConfig, rank: int, rendezvous_fd: int | None) -> ParallelGroup:
    if (size := config.tensor_parallel_size) == 1:
        return SINGLE_RANK
    device = None
    if config.kernels != "cpu" and torch.cuda.is_available():
        if (num_gpus := torch.cuda.device_count()) < size:
            raise StartupError(f"--tensor-parallel-size {size} needs {size} GPUs and finds {num_gpus}; lower it.")
        torch.cuda.set_device(device := torch.device("cuda", rank))
    # The file has no name, so that no way of dying leaves it behind. Only Linux can open such a file again.
    if not os.path.exists(path := f"/proc/self/fd/{rendezvous_fd}"):
        raise StartupError("--tensor-parallel-size above 1 needs Linux; leave it out.")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store = distributed.FileStore(path, size)  # type: ignore[attr-defined]
    store.set_timeout(_TIMEOUT)
    distributed.init_process_group(
        "nccl" if device else "gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT, device_id=device
    )
    return ParallelGroup(rank, size)
