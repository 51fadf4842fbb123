"""How `tercet serve` divides the cores and the NUMA nodes among a model's workers."""

from typing import Any

from tercet.runtime import numa, resources
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import ServeSettings


def worker_flags(settings: ServeSettings, index: int, count: int, first_gpu: int | None) -> dict[str, Any]:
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
