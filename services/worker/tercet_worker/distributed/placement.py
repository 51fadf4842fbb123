"""Decides how many ranks a worker has on a machine with several NUMA nodes, and where each runs. It needs no torch.

Unless the operator says where, a worker is either not bound or spread over all the nodes that it may use. So workers
that know nothing of each other never crowd one node while another is idle.
"""

import json
import logging
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace

from tercet.model import checkpoint
from tercet.runtime import numa, resources
from tercet.runtime.errors import StartupError
from tercet.runtime.numa import Core, Topology
from tercet.runtime.settings import WorkerSettings
from tercet_worker.config import EngineConfig, Placement

_log = logging.getLogger(__name__)
_LAYER_BYTES_PER_RANK = 256 << 20
"""Each rank after the first needs a token to read this much of a layer. With several ranks a step is not recorded, and
each layer waits for two sums, which would cost a smaller model more than local memory gains it."""
_CHECK = "-P", "-m", "tercet_worker.loading.rank_count"
_CHECK_TIMEOUT_S = 300


def place(settings: WorkerSettings, config: EngineConfig) -> EngineConfig:
    if not settings.numa_bind:
        return config
    topology = numa.read()
    if settings.numa_bind_nodes or settings.numa_bind_cpus:
        return _logged(replace(config, placements=_as_listed(settings, config, topology)))
    if topology.has_memory_policy:
        _log.info("This process has a memory policy, as from numactl, so its ranks are left where that puts them")
    if not topology.divisible:
        return config
    if config.kernels != "cpu" and resources.gpus():
        _log.info("Ranks on GPUs are bound to NUMA nodes only with --numa-bind-nodes or --numa-bind-cpus")
        return config
    cores = topology.cores
    threads = config.num_threads or min(resources.cores(), len(cores))
    spans_nodes = threads > max(map(len, numa.by_node(cores)))
    if settings.tensor_parallel_size is None and config.pipeline_parallel_size == 1:
        count, why_not_more = (
            _count_ranks(settings, config, cores) if spans_nodes else (1, "its threads fit on one node")
        )
        chosen = "one rank" if count == 1 else f"{count} tensor-parallel ranks"
        because = f", since {why_not_more}" if why_not_more else ""
        _log.info("On %d NUMA nodes, this worker runs %s%s", len(numa.nodes_of(cores)), chosen, because)
        # The flag is for each rank, and the operator expected one.
        cache_bytes = config.kv_cache_memory_bytes and -(-config.kv_cache_memory_bytes // count)
        config = replace(config, tensor_parallel_size=count, kv_cache_memory_bytes=cache_bytes)
    if config.tensor_parallel_size == 1 and not spans_nodes:
        return config
    # Stages compute in turn, so each is spread over all the nodes.
    shares = numa.divide(cores, config.tensor_parallel_size) * (config.pipeline_parallel_size // config.nnodes)
    return _logged(replace(config, placements=tuple(_on(share, config, len(cores)) for share in shares)))


def _on(cores: Sequence[Core], config: EngineConfig, cores_in_stage: int) -> Placement:
    """Linux puts a page on the node that first touches it. Where a rank has several, that would be one for all."""
    if config.num_threads:
        threads = config.num_threads // config.tensor_parallel_size
    else:
        threads = len(cores) * min(resources.cores(), cores_in_stage) // cores_in_stage
    nodes = numa.nodes_of(cores)
    return Placement(tuple(numa.cpus_of(cores)), max(1, threads), tuple(nodes) if len(nodes) > 1 else ())


def _count_ranks(settings: WorkerSettings, config: EngineConfig, cores: Sequence[Core]) -> tuple[int, str]:
    """The most that suit the machine, the flags and the model; and why, if that is not one for each node."""
    if reason := _needs_one_rank(settings, config):
        return 1, reason
    num_nodes = len(numa.nodes_of(cores))
    most = min(num_nodes, config.num_threads or num_nodes)
    if not (counts := [count for count in range(most, 1, -1) if numa.whole_nodes(cores, count)]):
        return 1, "its cores are spread unevenly over the nodes"
    model = config.model
    file_bytes = sum(path.stat().st_size for path in checkpoint.weight_files(model.folder, model.hf_config))
    if (
        isinstance(layers := model.hf_config.get("num_hidden_layers"), int)
        and file_bytes < layers * _LAYER_BYTES_PER_RANK
    ):
        return 1, "the model's layers are too small to gain from more"  # known without the seconds that a check takes
    count, reason = _check_model(config, counts)
    return count, reason or ("" if count == num_nodes else "its cores are spread unevenly over the nodes")


def _needs_one_rank(settings: WorkerSettings, config: EngineConfig) -> str | None:
    model, speculation = config.model, config.speculation
    reasons = {
        "the model pools or transcribes": model.pooling or model.transcribes,
        "each rank would run the model's encoders whole": model.media,
        "it has a draft model or head": speculation and speculation.method not in ("ngram", "none"),
        "the workers that it shares blocks with may have other hosts": settings.role != "both" or settings.kv_cache_dir,
        f"it has --kernels {config.kernels}": config.kernels not in ("auto", "cpu"),
        "its weights are random": config.load_format == "dummy",
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _check_model(config: EngineConfig, counts: list[int]) -> tuple[int, str]:
    """Only the model's own code knows whether it can be split, and that needs torch."""
    question = pickle.dumps((config, counts, _LAYER_BYTES_PER_RANK))
    try:
        command = [sys.executable, *_CHECK]
        done = subprocess.run(command, input=question, capture_output=True, check=True, timeout=_CHECK_TIMEOUT_S)
        count, reason = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        _log.debug("The check of the model failed: %s", getattr(error, "stderr", None) or error)
        return 1, "the check of whether the model can be split has failed"
    return count, reason


def _as_listed(settings: WorkerSettings, config: EngineConfig, topology: Topology) -> tuple[Placement, ...]:
    """As in vLLM: given both lists, the CPUs are for a rank's threads and the node is for its memory."""
    nodes, lists, count = settings.numa_bind_nodes, settings.numa_bind_cpus, len(config.local_ranks)
    for flag, entries in (("--numa-bind-nodes", nodes), ("--numa-bind-cpus (or VLLM_CPU_OMP_THREADS_BIND)", lists)):
        if entries and not topology.cores:
            raise StartupError(f"{flag} needs Linux; drop it.")
        if entries and len(entries) < count:
            raise StartupError(f"{flag} places {len(entries)} of this machine's {count} ranks; give an entry for each.")
        if len(entries) > count:
            _log.warning("%s has %d entries, and only %d will be used: one for each rank", flag, len(entries), count)
    usable = topology.memory_nodes if lists else numa.nodes_of(topology.cores)
    if wrong := set(nodes[:count]) - set(usable):
        known = numa.format_list(usable)
        raise StartupError(f"--numa-bind-nodes names node {min(wrong)}, and this process can use only {known}.")
    shares = [_with_cpus(topology.cores, text) for text in lists[:count]]
    shares = shares or [[core for core in topology.cores if core.node == node] for node in nodes[:count]]
    size, placements = config.tensor_parallel_size, []
    for rank, share in enumerate(shares):
        stage = shares[rank - rank % size :][:size]
        placement = _on(share, config, sum(map(len, stage)))
        if not config.num_threads:  # ranks of one stage that have the same cores divide them
            threads = min(placement.num_threads, max(1, len(share) // stage.count(share)))
            placement = placement._replace(num_threads=threads)
        placements.append(placement._replace(memory_nodes=(nodes[rank],)) if nodes and lists else placement)
    return tuple(placements)


def _with_cpus(cores: Sequence[Core], text: str) -> list[Core]:
    wanted, allowed = numa.parse_list(text), numa.cpus_of(cores)
    if wrong := wanted.difference(allowed):
        raise StartupError(
            f"--numa-bind-cpus (or VLLM_CPU_OMP_THREADS_BIND) names CPU {min(wrong)}, "
            f"and this process can use only {numa.format_list(allowed)}."
        )
    narrowed = (core._replace(cpus=tuple(cpu for cpu in core.cpus if cpu in wanted)) for core in cores)
    return [core for core in narrowed if core.cpus]


def _logged(config: EngineConfig) -> EngineConfig:
    for rank, (cpus, threads, nodes) in zip(config.local_ranks, config.placements, strict=False):
        memory = f"memory on NUMA nodes {numa.format_list(nodes)}" if nodes else "local memory"
        _log.info("Rank %d has CPUs %s, a thread count of %d and %s", rank, numa.format_list(cpus), threads, memory)
    return config
