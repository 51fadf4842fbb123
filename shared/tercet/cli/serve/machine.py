"""How `tercet serve` divides the GPUs, the cores and the NUMA nodes among its workers."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tercet.cli.serve.per_model import per_model_flags, roles
from tercet.runtime import numa, resources
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import ServeSettings

_MIN_WEIGHT = 0.1
"""A small model still needs room for a step, so it counts as at least this fraction of the largest on its device."""


class WorkerResources(NamedTuple):
    settings: dict[str, Any]
    environment: dict[str, str]


def num_gpus(settings: ServeSettings) -> int:
    """That one worker takes on this machine, if there are any."""
    ranks = (settings.tensor_parallel_size or 1) * settings.pipeline_parallel_size // settings.nnodes
    return 0 if settings.kernels == "cpu" else ranks


def divide_machine(
    per_model: Sequence[ServeSettings], sizes: Sequence[int], busy: Collection[str] = ()
) -> list[WorkerResources]:
    """For every worker of every model, given the sizes of their checkpoints. Models that run already have `busy`.

    Workers get GPUs of their own, and share one by size where they must. A model's workers divide the cores, but
    models do not: idle threads sleep, so each may use what the others leave.
    """
    workers = [(one, size) for one, size in zip(per_model, sizes, strict=True) for _ in roles(one)]
    gpus = resources.gpus() if len(workers) > 1 or busy else []
    free = [gpu for gpu in gpus if gpu not in busy]
    usable, devices, first = free if len(free) >= max(map(num_gpus, per_model)) else gpus, [], 0
    for one, _ in workers:
        ranks = num_gpus(one) if num_gpus(one) <= len(usable) else 0
        first = first if first + ranks <= len(usable) else 0
        devices.append(usable[first : first + ranks])
        first += ranks

    def memory_fraction(size: int, own: list[str]) -> float:
        beside = [other for (_, other), its in zip(workers, devices, strict=True) if its == own or set(its) & set(own)]
        least = max(1, _MIN_WEIGHT * max(beside))
        return max(size, least) / sum(max(other, least) for other in beside)

    allocations, indices = [], [index for one in per_model for index in range(len(roles(one)))]
    for (one, size), own, index in zip(workers, devices, indices, strict=True):
        stated = "gpu_memory_utilization" in per_model_flags(one, one.model)
        overrides = {
            **_core_flags(one, index, len(roles(one)), gpus.index(own[0]) if own else None),
            "gpu_memory_utilization": one.gpu_memory_utilization * (1 if stated else memory_fraction(size, own)),
        }
        allocations.append(WorkerResources(overrides, {"CUDA_VISIBLE_DEVICES": ",".join(own)} if own else {}))
    return allocations


def _core_flags(settings: ServeSettings, index: int, count: int, first_gpu: int | None) -> dict[str, Any]:
    """For one of `count` workers. `first_gpu` is its first among the visible ones, if they are divided too."""
    size, num_stages = settings.tensor_parallel_size or 1, settings.pipeline_parallel_size // settings.nnodes
    if count == 1 and first_gpu is None:
        return {}
    if settings.numa_bind_nodes or settings.numa_bind_cpus:
        ranks = size * num_stages
        first = index * ranks if first_gpu is None else first_gpu
        lists: dict[str, list[Any]] = {name: getattr(settings, name) for name in ("numa_bind_nodes", "numa_bind_cpus")}
        for name, entries in lists.items():
            if entries and len(entries) < first + ranks:
                raise StartupError(
                    f"--{name.replace('_', '-')} is too short; give an entry for each rank of each worker."
                )
        return {name: entries[first : first + ranks] for name, entries in lists.items()}
    threads = settings.num_threads or max(1, resources.cores() // count)
    if first_gpu is not None or not settings.numa_bind or not (topology := numa.read()).divisible:
        return {"num_threads": threads}
    shares = numa.divide(topology.cores, count * size)
    fit_on_one_node = threads * count <= max(map(len, numa.by_node(topology.cores)))
    if not shares or fit_on_one_node or threads * count > len(numa.cpus_of(topology.cores)):
        return {"num_threads": threads}
    own = shares[index * size : (index + 1) * size]
    return {
        "num_threads": settings.num_threads or min(threads, size * min(map(len, own))),
        "numa_bind_cpus": [numa.format_list(numa.cpus_of(share)) for share in own] * num_stages,
    }
